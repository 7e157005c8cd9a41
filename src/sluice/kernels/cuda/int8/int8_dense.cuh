// The arguments of a dense INT8 matmul, and the rows of its matrices.
//
//   FILE_ROWS   the weights are in the file's layout, and not in strips
#pragma once
#include "matrices.cuh"  // first, since it says how the decoders are compiled

#include "int8_weights.cuh"
#include "stack.cuh"

// A launch takes `row_blocks` row blocks, from `first_row_block` on.
struct Arguments {
  Gemm gemm;
  RoundedInputs inputs;
  ExpandedTile* panel;
  float4* partials;
  int* finished;
  const float* squares;  // [strips, STRIP_COLUMNS], each token's sum of squares over a strip
  int first_row_block, row_blocks, whole_tiles, splits;
  float epsilon;  // that of the inputs' norm

  DEVICE int strips() const { return ceil_div(gemm.columns, STRIP_COLUMNS); }
};

// One lane's view of any row of a matrix in strips.
template <class Format>
struct StripRow {
  const u8* strips;
  int lane;

  DEVICE Format gather(int strip) const {
    Format share;
    load_strip(share, strips + strip * Format::STRIP_BYTES, lane);
    return share;
  }

  DEVICE void prefetch(int strip) const {
    prefetch_line(strips + strip * Format::STRIP_BYTES + lane * (Format::STRIP_BYTES - 1) / (WARP - 1));
  }
};

// Returns the view of a row. A row past the matrix's last repeats the last.
template <class Format>
DEVICE auto row_of(const Arguments& args, const Matrix& matrix, int row) {
  if constexpr (FILE_ROWS) {
    return StackRow<Format>({matrix.strips, matrix.rows, args.gemm.columns, 0}, 0, row);
  } else {
    row = min(row, matrix.rows - 1);
    const u8* strips = matrix.strips + u64(row / STRIP_ROWS) * args.strips() * Format::STRIP_BYTES;
    return StripRow<Format>{strips, int(row % STRIP_ROWS * ROW_LANES + own_chunk())};
  }
}

// Returns the weights of a row block, for one `FormatPair`. The whole block must call it.
template <class Formats>
DEVICE auto decoded_weights(const Arguments& args, const Matrix& matrix, int row_block) {
  const auto upper_at = [&](int row) { return row_of<typename Formats::Upper>(args, matrix, row); };
  const auto lower_at = [&](int row) {
    return row_of<typename Formats::Lower>(args, GATED ? args.gemm.matrices[1] : matrix, row);
  };
  Formats::stage(THREADS);
  return DecodedWeights<decltype(upper_at(0)), decltype(lower_at(0))>(row_block - matrix.first_block,
                                                                      upper_at, lower_at);
}
