// Quantized weights times a few tokens, on tensor cores.
//
// Weights are decoded in registers and are the A operand of `mma`; a tile of 16 rows is an upper and a lower
// strip. Tokens are the B operand, 8 to a group. A block owns TILES tiles and TOKEN_GROUPS groups. Its WARPS
// warps take the strips along the rows in turn, and add their sums through shared memory at the end.
//
//   FORMATS   the distinct formats among the matrices, whose outputs lie side by side
//   GATED     there are two matrices: upper strips are the gate's, lower ones the other's, and the result
//             is their SwiGLU. FORMATS is then the format of each.
//   RAGGED    the columns are no multiple of STRIP_COLUMNS
//   AHEAD     a warp holds the strips of its next turn as well as those it is working on
//   RESIDENT_BLOCKS   how many blocks must fit a multiprocessor, which caps the registers
#define STAGES_GRIDS
#include "formats.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_TOKENS = TOKEN_GROUPS * GROUP_TOKENS;
constexpr int BLOCK_STRIP_ROWS = 2 * TILES * STRIP_ROWS;
constexpr int BLOCK_OUTPUTS = GATED ? BLOCK_STRIP_ROWS / 2 : BLOCK_STRIP_ROWS;
constexpr int MAX_MATRICES = 4;
constexpr int BANK_PADDING = 4;

struct Matrix {
  const u8* strips;
  int format;  // an index into FORMATS
  int rows, first_output, first_block;
};

struct Arguments {
  Matrix matrices[MAX_MATRICES];
  const half* x;
  const float* bias;
  void* out;
  int tokens, columns, out_columns, output;
};

using Sums = float[TILES][TOKEN_GROUPS][4];

// One half, upper or lower, of each of the block's tiles.
template <class Format>
struct Halves {
  const u8* rows[TILES];
  Format current[TILES], next[TILES];

  DEVICE Halves(const Matrix& matrix, int first_strip_row, int row_strips) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      const int strip_row = min(first_strip_row + tile, (matrix.rows - 1) / STRIP_ROWS);
      rows[tile] = matrix.strips + u64(strip_row) * row_strips * Format::STRIP_BYTES;
    }
  }

  DEVICE void load(Format (&shares)[TILES], int strip) const {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
      load_strip(shares[tile], rows[tile] + strip * Format::STRIP_BYTES, lane_index());
  }

  DEVICE void start(int row_strips) {
    if (warp_index() < row_strips) load(current, warp_index());
    if (AHEAD && warp_index() + WARPS < row_strips) load(next, warp_index() + WARPS);
  }

  // Moves on from `strip` to the warp's next.
  DEVICE void advance(int strip, int row_strips) {
    if constexpr (AHEAD) {
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) current[tile] = next[tile];
      if (strip + 2 * WARPS < row_strips) load(next, strip + 2 * WARPS);
    } else if (strip + WARPS < row_strips) {
      load(current, strip + WARPS);
    }
  }
};

template <class Upper, class Lower>
DEVICE void multiply(const Arguments& args, const Matrix& matrix, int first_row, Sums& sums) {
  const int row_strips = ceil_div(args.columns, STRIP_COLUMNS), first_strip_row = first_row / STRIP_ROWS;
  Halves<Upper> upper(matrix, first_strip_row, row_strips);
  Halves<Lower> lower(GATED ? args.matrices[1] : matrix, first_strip_row + (GATED ? 0 : TILES), row_strips);
  upper.start(row_strips);
  lower.start(row_strips);
  Upper::stage(THREADS);
  if constexpr (!same_format<Upper, Lower>) Lower::stage(THREADS);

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

template <class First, class... Others>
DEVICE void multiply_format(const Arguments& args, const Matrix& matrix, int format, int first_row,
                            Sums& sums) {
  if constexpr (GATED) multiply<First, Others...>(args, matrix, first_row, sums);
  else if constexpr (sizeof...(Others) == 0) multiply<First, First>(args, matrix, first_row, sums);
  else if (format == 0) multiply<First, First>(args, matrix, first_row, sums);
  else multiply_format<Others...>(args, matrix, format - 1, first_row, sums);
}

DEVICE void write_outputs(const Arguments& args, const Matrix& matrix, int first_row, const Sums& sums) {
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

KERNEL(product, THREADS, RESIDENT_BLOCKS, Arguments) {
  const int block = blockIdx.x;
  int reached = 0;
#pragma unroll
  for (int i = 1; i < MAX_MATRICES; i++) reached += block >= args.matrices[i].first_block;
  const Matrix& matrix = args.matrices[GATED ? 0 : reached];
  const int first_row = (block - matrix.first_block) * BLOCK_OUTPUTS;
  Sums sums = {};
  multiply_format<FORMATS>(args, matrix, matrix.format, first_row, sums);
  write_outputs(args, matrix, first_row, sums);
}
