// Repacks a matrix of format FORMAT into strips, and dequantizes its rows.
//
// `pack`, `unpack` and `unpack_rows` give a warp one strip. `embed` gives a block one token, and a thread one
// lane's share of each strip that the token's row crosses.
#include "formats.cuh"
#include "step.cuh"

constexpr int THREADS = 128;

DEVICE int strip_of_warp() { return blockIdx.x * (THREADS / WARP) + warp_index(); }

DEVICE FORMAT loaded_share(const u8* strip, int lane) {
  FORMAT share;
  load_strip(share, strip, lane);
  return share;
}

struct PackArguments {
  const u8* file_rows;
  u8* strips;
  int rows, row_bytes, row_strips;
};

KERNEL(pack, THREADS, 1, PackArguments) {
  begin_kernel();
  const int strip = strip_of_warp(), lane = lane_index();
  if (strip >= ceil_div(args.rows, STRIP_ROWS) * args.row_strips) return;
  const int row = strip / args.row_strips * STRIP_ROWS + lane / ROW_LANES;
  const int offset = strip % args.row_strips * FORMAT::FILE_BYTES;
  FORMAT share;
  share.gather({args.file_rows + u64(row) * args.row_bytes + offset,
                row < args.rows ? args.row_bytes - offset : 0, lane % ROW_LANES * CHUNK, false});
  store_strip(share, args.strips + u64(strip) * FORMAT::STRIP_BYTES, lane);
}

struct UnpackArguments {
  const u8* source;  // strips, or rows in the file's layout
  half* out;
  int rows, columns, row_bytes;
};

// `share_of(strip, row, strip within the row)` gives the lane's share of its warp's strip.
template <class ShareOf>
DEVICE void unpack_strip(const UnpackArguments& args, ShareOf share_of) {
  begin_kernel();
  const int strip = strip_of_warp(), lane = lane_index(), row_strips = ceil_div(args.columns, STRIP_COLUMNS);
  const int row = strip / row_strips * STRIP_ROWS + lane / ROW_LANES;
  if (row >= args.rows) return;
  half* out = args.out + u64(row) * args.columns;
  decode_share(share_of(strip, row, strip % row_strips), strip % row_strips * STRIP_COLUMNS, args.columns,
               [&](int column, uint4 chunk) { at<uint4>(out + column) = chunk; });
}

KERNEL(unpack, THREADS, 1, UnpackArguments) {
  unpack_strip(args, [&](int strip, int, int) {
    return loaded_share(args.source + u64(strip) * FORMAT::STRIP_BYTES, lane_index());
  });
}

KERNEL(unpack_rows, THREADS, 1, UnpackArguments) {
  unpack_strip(args, [&](int, int row, int within) {
    const int offset = within * FORMAT::FILE_BYTES;
    FORMAT share;
    share.gather({args.source + u64(row) * args.row_bytes + offset, args.row_bytes - offset,
                  lane_index() % ROW_LANES * CHUNK, false});
    return share;
  });
}

struct EmbedArguments {
  const u8* strips;
  const StepRow* rows;
  const int* last_tokens;
  float* out;
  int columns;
  float scale;
};

KERNEL(embed, THREADS, 1, EmbedArguments) {
  begin_kernel();
  const int token = args.rows[blockIdx.x].input_token(args.last_tokens);
  const int row_strips = ceil_div(args.columns, STRIP_COLUMNS);
  const int lane = token % STRIP_ROWS * ROW_LANES + threadIdx.x % ROW_LANES;
  for (int strip = threadIdx.x / ROW_LANES; strip < row_strips; strip += THREADS / ROW_LANES)
    decode_share(
        loaded_share(args.strips + (u64(token / STRIP_ROWS) * row_strips + strip) * FORMAT::STRIP_BYTES,
                     lane),
        strip * STRIP_COLUMNS, args.columns, [&](int column, uint4 chunk) {
          Chunk::of(chunk).times(args.scale).store(args.out + u64(blockIdx.x) * args.columns + column);
        });
}
