// The kernels of one instruction set. The build compiles this file once for each, as SLUICE_ISA.
#include "kernels/attention.h"
#include "kernels/delta_trees.h"
#include "kernels/file_rows.h"
#include "kernels/float_product.h"
#include "kernels/formats/floats.h"
#include "kernels/formats/grouped.h"
#include "kernels/formats/indexed.h"
#include "kernels/formats/integers.h"
#include "kernels/logits.h"
#include "kernels/quantized_product.h"
#include "kernels/sparse.h"

namespace sluice::SLUICE_ISA {

template <class Product>
constexpr FormatKernels format(const char* name, CodeBook* book = nullptr) {
  return {name,
          Product::kQuantized,
          book,
          interleave_strip<typename Product::Format>,
          multiply_band<Product>,
          multiply_file_rows<Product>,
          multiply_scattered<Product>,
          decode_row<Product>};
}

template <class Format>
constexpr FormatKernels indexed(const char* name) {
  return format<QuantizedProduct<Format>>(name, &code_books[Format::kBook]);
}

// clang-format off
constexpr FormatKernels kFormats[] = {
    format<FloatProduct<F32>>("F32"),
    format<FloatProduct<F16>>("F16"),
    format<FloatProduct<BF16>>("BF16"),
    format<WideFloatProduct<FP8>>("FP8"),
    format<QuantizedProduct<MXFP4>>("MXFP4"),
    format<QuantizedProduct<NVFP4>>("NVFP4"),
    format<QuantizedProduct<NVFP4_64>>("NVFP4_64"),
    format<QuantizedProduct<NVFP4_256>>("NVFP4_256"),
    format<QuantizedProduct<Q4_0>>("Q4_0"),
    format<QuantizedProduct<Q4_1>>("Q4_1"),
    format<QuantizedProduct<Q5_0>>("Q5_0"),
    format<QuantizedProduct<Q5_1>>("Q5_1"),
    format<QuantizedProduct<Q8_0>>("Q8_0"),
    format<QuantizedProduct<INT4>>("INT4"),
    format<QuantizedProduct<TQ1_0>>("TQ1_0"),
    format<QuantizedProduct<TQ2_0>>("TQ2_0"),
    format<QuantizedProduct<Q2_K>>("Q2_K"),
    format<QuantizedProduct<Q3_K>>("Q3_K"),
    format<QuantizedProduct<Q4_K>>("Q4_K"),
    format<QuantizedProduct<Q5_K>>("Q5_K"),
    format<QuantizedProduct<Q6_K>>("Q6_K"),
    indexed<IQ1_S>("IQ1_S"),
    indexed<IQ1_M>("IQ1_M"),
    indexed<IQ2_XXS>("IQ2_XXS"),
    indexed<IQ2_XS>("IQ2_XS"),
    indexed<IQ2_S>("IQ2_S"),
    indexed<IQ3_XXS>("IQ3_XXS"),
    indexed<IQ3_S>("IQ3_S"),
    indexed<IQ4_NL>("IQ4_NL"),
    indexed<IQ4_XS>("IQ4_XS"),
};
// clang-format on

constexpr Kernels all_kernels() {
  Kernels kernels{};
  kernels.formats = kFormats;
  kernels.format_count = sizeof kFormats / sizeof kFormats[0];
  kernels.strip_rows = kLanes;
  kernels.tile_queries = kTileQueries;
  kernels.to_bytes = to_byte_blocks;
  kernels.to_floats = to_float_blocks;
  kernels.store = store_result;
  kernels.store_gated = store_gated;
  kernels.add_scaled = add_scaled;
  kernels.normalize = normalize;
  kernels.sigmoids = sigmoids;
  kernels.triple_dot = triple_dot;
  kernels.choose_neurons = choose_neurons;
  kernels.mix_neurons = mix_neurons;
  kernels.rotate_head = rotate_head;
  kernels.spread_head = spread_head;
  kernels.write_cell = write_cell;
  kernels.attend = attend;
  kernels.gate_head = gate_head;
  kernels.convolve = convolve;
  kernels.delta_rule = delta_rule;
  kernels.delta_tree = delta_tree;
  kernels.keep_path = keep_path;
  kernels.penalize = penalize;
  kernels.chunk_maxima = chunk_maxima;
  kernels.exponentials = exponentials;
  kernels.mass = mass;
  return kernels;
}

// Initialised when compiled, so that loading the module runs none of this set's instructions.
extern constexpr Kernels kKernels = all_kernels();

}  // namespace sluice::SLUICE_ISA
