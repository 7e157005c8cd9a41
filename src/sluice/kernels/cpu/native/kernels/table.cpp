// The kernels of one instruction set. The build compiles this file once for each, as SLUICE_ISA.
#include "kernels/attention.h"
#include "kernels/delta_trees.h"
#include "kernels/file_rows.h"
#include "kernels/float_product.h"
#include "kernels/logits.h"
#include "kernels/quantized_product.h"

namespace sluice::SLUICE_ISA {

template <class Product>
constexpr FormatKernels format(const char* name) {
  return {name,
          Product::kQuantized,
          interleave_strip<typename Product::Format>,
          multiply_band<Product>,
          multiply_file_rows<Product>,
          decode_row<Product>};
}

// clang-format off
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
