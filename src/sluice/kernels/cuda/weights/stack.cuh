// Reads a stack (all of a layer's expert matrices, in the file's layout) a strip at a time, through the
// decoders of formats.cuh.
//
//   RAGGED   some stack's columns are not a multiple of STRIP_COLUMNS
#pragma once
#include "formats.cuh"

struct Stack {
  const u8* data;
  int rows, columns;  // the size of each matrix
  int stride;         // bytes from one matrix to the next

  DEVICE int row_strips() const { return ceil_div(columns, STRIP_COLUMNS); }
};

// A format with blocks of 32 columns, gathered so that each lane has two whole blocks and not a chunk of all
// eight. That takes a third of the loads. The other operand must follow `placed_column<true>`.
template <class Format>
struct Blockwise : Format {
  DEVICE void gather(const FileRow& row) { Format::gather_blocks(row); }
};

template <>
struct Blockwise<MXFP4> : Mxfp4Blocks {};

template <class Format>
constexpr bool is_blockwise = false;
template <class Format>
constexpr bool is_blockwise<Blockwise<Format>> = true;

// One lane's view of one row. A row past the matrix's last repeats the last.
template <class Format>
struct StackRow {
  const u8* bytes;
  int size;

  StackRow() = default;

  DEVICE StackRow(const Stack& stack, int matrix, int row)
      : size(stack.columns / CHUNK * Format::FILE_BYTES / (STRIP_COLUMNS / CHUNK)) {
    bytes = stack.data + u64(matrix) * stack.stride + u64(min(row, stack.rows - 1)) * size;
  }

  DEVICE Format gather(int strip) const {
    const int offset = strip * Format::FILE_BYTES;
    Format share;
    share.gather({bytes + offset, size - offset, lane_index() % ROW_LANES * CHUNK, !RAGGED});
    return share;
  }

  // Prefetches a strip into L2.
  DEVICE void prefetch(int strip) const {
    const int within = own_chunk() * (Format::FILE_BYTES - 1) / (ROW_LANES - 1);
    prefetch_line(bytes + min(strip * Format::FILE_BYTES + within, size - 1));
  }
};
