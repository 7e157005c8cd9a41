// Quantized weights times a few tokens, on tensor cores.
//
// Weights are decoded in registers and are the A operand of `mma`; a tile of 16 rows is an upper and a lower
// strip. Tokens are the B operand, 8 to a group. A block owns TILES tiles and TOKEN_GROUPS groups. Its WARPS
// warps take the strips along the rows in turn, and add their sums through shared memory at the end.
//
//   RAGGED    the columns are no multiple of STRIP_COLUMNS
//   AHEAD     a warp holds the strips of its next turn as well as those it is working on
//   RESIDENT_BLOCKS   how many blocks must fit a multiprocessor, which caps the registers
#include "matrices.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_TOKENS = TOKEN_GROUPS * GROUP_TOKENS;
constexpr int BLOCK_STRIP_ROWS = 2 * TILES * STRIP_ROWS;
constexpr int BLOCK_OUTPUTS = GATED ? BLOCK_STRIP_ROWS / 2 : BLOCK_STRIP_ROWS;
constexpr int BANK_PADDING = 4;

using Sums = float[TILES][TOKEN_GROUPS][4];

template <class Formats>
DEVICE void multiply(const Product& args, const Matrix& matrix, int first_row, Sums& sums) {
  const int row_strips = ceil_div(args.columns, STRIP_COLUMNS), first_strip_row = first_row / STRIP_ROWS;
  Halves<typename Formats::Upper, TILES, WARPS, AHEAD> upper(matrix, first_strip_row, row_strips);
  Halves<typename Formats::Lower, TILES, WARPS, AHEAD> lower(
      GATED ? args.matrices[1] : matrix, first_strip_row + (GATED ? 0 : TILES), row_strips);
  upper.start(warp_index(), row_strips);
  lower.start(warp_index(), row_strips);
  Formats::stage(THREADS);

  const half* x[TOKEN_GROUPS];
#pragma unroll
  for (int t = 0; t < TOKEN_GROUPS; t++) {
    const int token = blockIdx.y * BLOCK_TOKENS + t * GROUP_TOKENS + lane_index() / ROW_LANES;
    x[t] = args.x + min(token, args.tokens - 1) * args.columns;
  }
  begin_kernel();

  for (int strip = warp_index(); strip < row_strips; strip += WARPS) {
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const int column = strip * STRIP_COLUMNS + group * GROUP_COLUMNS + lane_index() % ROW_LANES * CHUNK;
      uint4 b[TOKEN_GROUPS];
#pragma unroll
      for (int t = 0; t < TOKEN_GROUPS; t++)
        b[t] = RAGGED && column >= args.columns ? uint4{} : at<uint4>(x[t] + column);
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        const uint4 u = upper.current[tile].decode(group), l = lower.current[tile].decode(group);
#pragma unroll
        for (int t = 0; t < TOKEN_GROUPS; t++) multiply_group(sums[tile][t], u, l, b[t]);
      }
    }
    upper.advance(strip, row_strips);
    lower.advance(strip, row_strips);
  }
}

DEVICE void write_outputs(const Product& args, const Matrix& matrix, int first_row, const Sums& sums) {
  // Upper strips' rows, then lower strips'.
  __shared__ float of_warp[WARPS][BLOCK_TOKENS][BLOCK_STRIP_ROWS + BANK_PADDING];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
#pragma unroll
    for (int t = 0; t < TOKEN_GROUPS; t++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int token = t * GROUP_TOKENS + lane_index() % ROW_LANES * 2 + i % 2;
        of_warp[warp_index()][token][(i / 2 * TILES + tile) * STRIP_ROWS + lane_index() / ROW_LANES] =
            sums[tile][t][i];
      }
  __syncthreads();

  const int first_token = blockIdx.y * BLOCK_TOKENS, tokens = min(BLOCK_TOKENS, args.tokens - first_token);
  for (int i = threadIdx.x; i < tokens * BLOCK_OUTPUTS; i += THREADS) {
    const int token = i / BLOCK_OUTPUTS, row = i % BLOCK_OUTPUTS;
    if (first_row + row >= matrix.rows) continue;
    const auto total = [&](int of_row) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) sum += of_warp[warp][token][of_row];
      return sum;
    };
    const int column = matrix.first_output + first_row + row;
    const u64 index = u64(first_token + token) * args.out_columns + column;
    float value = GATED ? swiglu(total(row), total(BLOCK_STRIP_ROWS / 2 + row)) : total(row);
    if (args.bias) value += args.bias[column];
    write_output(args.output, args.out, index, value);
  }
}

KERNEL(product, THREADS, RESIDENT_BLOCKS, Product) {
  const Matrix& matrix = args.matrix_of(blockIdx.x);
  const int first_row = (blockIdx.x - matrix.first_block) * BLOCK_OUTPUTS;
  Sums sums = {};
  with_formats<FORMATS>(matrix.format,
                        [&](auto formats) { multiply<decltype(formats)>(args, matrix, first_row, sums); });
  write_outputs(args, matrix, first_row, sums);
}
