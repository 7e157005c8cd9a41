// The kernels of one instruction set. The build compiles this file once for each, as SLUICE_ISA.
#include "kernels/attention.h"
#include "kernels/float_product.h"
#include "kernels/logits.h"
#include "kernels/quantized_product.h"

namespace sluice::SLUICE_ISA {

template <class Product>
constexpr FormatKernels format(const char* name) {
  return {name, Product::kQuantized, interleave_strip<typename Product::Format>, multiply_band<Product>, decode_row<Product>};
}

constexpr FormatKernels kFormats[] = {
    format<FloatProduct<F32>>("F32"),
    format<FloatProduct<F16>>("F16"),
    format<FloatProduct<BF16>>("BF16"),
    format<QuantizedProduct<Q4_0>>("Q4_0"),
    format<QuantizedProduct<Q5_0>>("Q5_0"),
    format<QuantizedProduct<Q5_1>>("Q5_1"),
    format<QuantizedProduct<Q8_0>>("Q8_0"),
    format<QuantizedProduct<Q4_K>>("Q4_K"),
    format<QuantizedProduct<Q5_K>>("Q5_K"),
    format<QuantizedProduct<Q6_K>>("Q6_K"),
};

const Kernels kKernels = {
    kFormats,    sizeof kFormats / sizeof kFormats[0],
    kLanes, kTileQueries,

    to_byte_blocks, to_float_blocks, store_result, store_gated,
    rotate_head,    cache_head,      attend,
    penalize,       chunk_maxima,    exponentials,
};

}  // namespace sluice::SLUICE_ISA
