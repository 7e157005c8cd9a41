// A GEMM of dense quantized weights and a prompt's tokens, on INT8 tensor cores (see int8_tile.cuh).
//
//   OUTPUT    how the results are written: see `Output`
//   DIVIDES   the inputs are yet to be divided by their norm (see int8_inputs.cu); there is then no bias
//             and no residual
//
// A block takes one tile of rows and tokens. The tiles that would leave the last wave of blocks partly empty
// are split along the columns (split-K) instead, among several blocks each.
#include "int8_dense.cuh"
#include "int8_tile.cuh"
#include "split_k.cuh"

// Blocks go down the rows with this many tiles of tokens, so that those in flight share both their operands.
// Expanded weights are larger, and so are shared more.
constexpr int BAND_TILES = (EXPANDED ? 1024 : 512) / TILE_TOKENS;

static_assert(SHARED_BYTES == STAGES * sizeof(Stage), "int8_gemm.py must agree on the size of shared memory");

// The work of one block.
struct Work {
  int split_tile, split = 0, splits = 1;  // a tile that is whole has a negative `split_tile`
  int row_block, first_token, tokens;

  DEVICE Work(const Arguments& args) : split_tile(int(blockIdx.x) - args.whole_tiles) {
    if (split_tile >= 0) splits = args.splits, split = split_tile % splits, split_tile /= splits;
    const int tile = args.whole_tiles + split_tile, band = tile / (BAND_TILES * args.row_blocks);
    const int within = tile % (BAND_TILES * args.row_blocks);
    const int width = min(BAND_TILES, ceil_div(args.gemm.tokens, TILE_TOKENS) - band * BAND_TILES);
    row_block = args.first_row_block + within / width;
    first_token = (band * BAND_TILES + within % width) * TILE_TOKENS;
    tokens = min(TILE_TOKENS, args.gemm.tokens - first_token);
  }
};

// Calls `visit(index, place)` for each of the lane's tokens, with the address of its first output.
template <class Element, class Visit>
DEVICE void each_output(const Gemm& gemm, const Matrix& matrix, const Work& work, Visit visit) {
  const int row = first_output(work.row_block - matrix.first_block);
  if (row >= matrix.rows) return;
  const u64 first_token = work.first_token + lane_token(0);
  Element* place =
      static_cast<Element*>(gemm.out) + first_token * gemm.out_columns + matrix.first_output + row;
#pragma unroll
  for (int index = 0; index < 2 * TOKEN_GROUPS; index++) {
    if (lane_token(index) < work.tokens) visit(index, place);
    place += (index % 2 ? GROUP_TOKENS - 1 : 1) * gemm.out_columns;
  }
}

// The sums start from the bias and the residual stream, which then arrive while the first strip is decoded.
DEVICE void start_sums(const Gemm& gemm, const Matrix& matrix, const Work& work, Sums& sums) {
  const int row = min(first_output(work.row_block - matrix.first_block), matrix.rows - LANE_OUTPUTS);
  if (OUTPUT == ADD_FLOAT)
    each_output<float>(gemm, matrix, work, [&](int index, const float* place) {
      const auto held = at<Outputs>(place);
#pragma unroll
      for (int i = 0; i < LANE_OUTPUTS; i++) sums[i / 2][index / 2][i % 2 * 2 + index % 2] = held.values[i];
    });
  if (gemm.bias)
#pragma unroll
    for (int i = 0; i < LANE_OUTPUTS; i++) {
      const float bias = gemm.bias[matrix.first_output + row + i];
#pragma unroll
      for (auto& own : sums[i / 2]) own[i % 2 * 2] += bias, own[i % 2 * 2 + 1] += bias;
    }
}

// Returns the reciprocal norm of the tile's token with this thread's number.
DEVICE float norm_factor(const Arguments& args, const Work& work) {
  static_assert(!DIVIDES || TILE_TOKENS <= THREADS);
  const float* own = args.squares + work.first_token + min(int(threadIdx.x), work.tokens - 1);
  float squares = 0;
#pragma unroll 16
  for (int strip = 0; strip < args.strips(); strip++) squares += own[strip * STRIP_COLUMNS];
  return rsqrtf(squares / args.gemm.columns + args.epsilon);
}

// Multiplies each token's sums by the `factor` of the thread with its number. The whole block must call it.
DEVICE void scale_sums(float factor, Sums& sums) {
  float* factors = static_cast<float*>(dynamic_shared());
  __syncthreads();  // other warps may still be reading the ring
  factors[threadIdx.x] = factor;
  __syncthreads();
#pragma unroll
  for (int index = 0; index < 2 * TOKEN_GROUPS; index++)
#pragma unroll
    for (int i = 0; i < LANE_OUTPUTS * (1 + GATED); i++)
      sums[i / 2][index / 2][i % 2 * 2 + index % 2] *= factors[lane_token(index)];
}

template <class Weights>
DEVICE void multiply(const Arguments& args, const Matrix& matrix, const Work& work, Weights weights,
                     Sums& sums) {
  const int first_strip = args.strips() * work.split / work.splits;
  const int end_strip = args.strips() * (work.split + 1) / work.splits;
  weights.prefetch(first_strip);
  begin_kernel();
  if (!GATED && work.split == 0) start_sums(args.gemm, matrix, work, sums);
  const float factor = DIVIDES ? norm_factor(args, work) : 1.0f;
  // Whole stages take the fewest instructions to copy, so the inputs are padded by one stage.
  const auto copy = [&](RoundedStrip* target, const RoundedStrip* strips, int first, int) {
    constexpr int VECTORS = sizeof(RoundedStrip) / sizeof(uint4), STAGE_VECTORS = STAGE_TOKENS * VECTORS;
    const uint4* source = &at<uint4>(strips) + u32((work.first_token + first) * VECTORS + threadIdx.x);
#pragma unroll
    for (int i = 0; i < STAGE_VECTORS; i += THREADS)
      if (i + THREADS <= STAGE_VECTORS || i + threadIdx.x < STAGE_VECTORS)
        copy_async(&at<uint4>(target) + threadIdx.x + i, source + i);
  };
  multiply_tile(weights, args.inputs, copy, work.tokens, first_strip, end_strip, sums);
  if constexpr (DIVIDES) scale_sums(factor, sums);
}

KERNEL(multiply_int8, THREADS, RESIDENT_BLOCKS, Arguments) {
  const Gemm& gemm = args.gemm;
  const Work work(args);
  const Matrix& matrix = gemm.matrix_of(work.row_block);
  Sums sums = {};
#if EXPANDED
  multiply(args, matrix, work,
           ExpandedWeights(args.panel, work.row_block - args.first_row_block, args.strips()), sums);
#else
  with_formats<FORMATS>(matrix.format, [&](auto formats) {
    multiply(args, matrix, work, decoded_weights<decltype(formats)>(args, matrix, work.row_block), sums);
  });
#endif
  constexpr int COUNT = TILES * TOKEN_GROUPS;
  const int used = COUNT - TOKEN_GROUPS + ceil_div(work.tokens, GROUP_TOKENS);
  if (work.splits > 1 &&
      !merge_splits<THREADS, COUNT>(&at<float[4]>(sums),
                                    args.partials + u64(work.split_tile) * work.splits * COUNT * THREADS,
                                    args.finished + work.split_tile, work.split, work.splits, used))
    return;
  const auto store = [&](int index, auto* place) { Outputs::of(sums, index).store(place); };
  if constexpr (OUTPUT == STORE_HALF) each_output<half>(gemm, matrix, work, store);
  else each_output<float>(gemm, matrix, work, store);
}
