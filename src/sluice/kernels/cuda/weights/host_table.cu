// Looks up the rows of an embedding table of format FORMAT, which lies in pinned RAM in the file's layout.
//
// A block takes up to BLOCK_STRIPS strips' width of one token's row. It copies those bytes to shared memory
// in aligned vectors, which all cross PCIe at once, and then four lanes decode each strip's width.
#include "formats.cuh"
#include "step.cuh"

constexpr int THREADS = BLOCK_STRIPS * ROW_LANES;
constexpr int BLOCK_BYTES = BLOCK_STRIPS * FORMAT::FILE_BYTES, VECTOR_BYTES = sizeof(uint4);
constexpr int THREAD_VECTORS = BLOCK_BYTES / (THREADS * VECTOR_BYTES) + 1;  // with room for a skewed start
static_assert(THREAD_VECTORS * THREADS * VECTOR_BYTES >= BLOCK_BYTES + VECTOR_BYTES);

struct Arguments {
  const u8* const* pieces;  // each holds `piece_rows` rows, and is padded to whole vectors
  const StepRow* rows;
  const int* last_tokens;
  float* out;
  int piece_rows, row_bytes, columns;
  float scale;
};

KERNEL(embed_from_host, THREADS, 1, Arguments) {
  __shared__ uint4 vectors[THREAD_VECTORS * THREADS];
  begin_kernel();
  const int token = args.rows[blockIdx.x].input_token(args.last_tokens);
  const int done = blockIdx.y * BLOCK_BYTES, size = min(BLOCK_BYTES, args.row_bytes - done);
  const int start = token % args.piece_rows * args.row_bytes + done, skew = start % VECTOR_BYTES;
  const uint4* source = &at<uint4>(args.pieces[token / args.piece_rows] + start - skew) + threadIdx.x;
  uint4 held[THREAD_VECTORS] = {};
#pragma unroll
  for (int i = 0; i < THREAD_VECTORS; i++)
    if (int(i * THREADS + threadIdx.x) * VECTOR_BYTES < skew + size)
      held[i] = load_once(source + i * THREADS);
#pragma unroll
  for (int i = 0; i < THREAD_VECTORS; i++) vectors[i * THREADS + threadIdx.x] = held[i];
  __syncthreads();

  const int strip = threadIdx.x / ROW_LANES, offset = strip * FORMAT::FILE_BYTES;
  FORMAT share;
  share.gather({&at<u8>(vectors) + skew + offset, size - offset, int(own_chunk()) * CHUNK, false});
  float* out = args.out + u64(blockIdx.x) * args.columns;
  decode_share(share, (blockIdx.y * BLOCK_STRIPS + strip) * STRIP_COLUMNS, args.columns,
               [&](int column, uint4 chunk) { Chunk::of(chunk).times(args.scale).store(out + column); });
}
