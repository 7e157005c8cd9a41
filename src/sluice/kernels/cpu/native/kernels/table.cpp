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

#if defined(SLUICE_AMX_HEADER)
#include "kernels/amx_product.h"
#endif

namespace sluice::SLUICE_ISA {

// `Panels` differs from `Product` at most in how it multiplies many tokens.
template <class Product, class Panels = Product>
constexpr FormatKernels format(const char* name, CodeBook* book = nullptr) {
  return {name,
          Product::kQuantized,
          book,
          interleave_strip<typename Product::Format>,
          multiply_band<Panels>,
          multiply_file_rows<Panels>,
          multiply_scattered<Product>,
          decode_row<Product>};
}

template <class Format, template <class> class Panels>
constexpr FormatKernels quantized(const char* name, CodeBook* book = nullptr) {
  return format<QuantizedProduct<Format>, Panels<Format>>(name, book);
}

template <class Format, template <class> class Panels>
constexpr FormatKernels indexed(const char* name) {
  return quantized<Format, Panels>(name, &code_books[Format::kBook]);
}

// clang-format off
template <template <class> class Panels>
constexpr FormatKernels kFormats[] = {
    format<FloatProduct<F32>>("F32"),
    format<FloatProduct<F16>>("F16"),
    format<FloatProduct<BF16>>("BF16"),
    format<WideFloatProduct<FP8>>("FP8"),
    quantized<MXFP4, Panels>("MXFP4"),
    quantized<NVFP4, Panels>("NVFP4"),
    quantized<NVFP4_64, Panels>("NVFP4_64"),
    quantized<NVFP4_256, Panels>("NVFP4_256"),
    quantized<Q4_0, Panels>("Q4_0"),
    quantized<Q4_1, Panels>("Q4_1"),
    quantized<Q5_0, Panels>("Q5_0"),
    quantized<Q5_1, Panels>("Q5_1"),
    quantized<Q8_0, Panels>("Q8_0"),
    quantized<INT4, Panels>("INT4"),
    quantized<TQ1_0, Panels>("TQ1_0"),
    quantized<TQ2_0, Panels>("TQ2_0"),
    quantized<Q2_K, Panels>("Q2_K"),
    quantized<Q3_K, Panels>("Q3_K"),
    quantized<Q4_K, Panels>("Q4_K"),
    quantized<Q5_K, Panels>("Q5_K"),
    quantized<Q6_K, Panels>("Q6_K"),
    indexed<IQ1_S, Panels>("IQ1_S"),
    indexed<IQ1_M, Panels>("IQ1_M"),
    indexed<IQ2_XXS, Panels>("IQ2_XXS"),
    indexed<IQ2_XS, Panels>("IQ2_XS"),
    indexed<IQ2_S, Panels>("IQ2_S"),
    indexed<IQ3_XXS, Panels>("IQ3_XXS"),
    indexed<IQ3_S, Panels>("IQ3_S"),
    indexed<IQ4_NL, Panels>("IQ4_NL"),
    indexed<IQ4_XS, Panels>("IQ4_XS"),
};
// clang-format on

template <int Formats>
constexpr Kernels all_kernels(const FormatKernels (&formats)[Formats]) {
  Kernels kernels{};
  kernels.formats = formats;
  kernels.format_count = Formats;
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
extern constexpr Kernels kKernels = all_kernels(kFormats<QuantizedProduct>);
#if defined(SLUICE_AMX_HEADER)
extern constexpr Kernels kAmxKernels = all_kernels(kFormats<AmxProduct>);
#endif

}  // namespace sluice::SLUICE_ISA
