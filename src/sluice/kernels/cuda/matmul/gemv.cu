// A GEMV: quantized weights times one token, normed first if NORMED, with one block per multiprocessor.
//
// A block owns a run of tiles. An item is one strip's width of a tile, and the block's WARPS warps take the
// items in turn. Each warp has SLOTS items on their way to shared memory, the first of them while earlier
// kernels still run. Every item stores its sums, and they are added in order at the end.
//
//   ROW_STRIPS   the strips along a row
//   SLOT_BYTES   room for an upper and a lower strip of any of the formats
#include "matrices.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int TILE_ROWS = 2 * STRIP_ROWS;
constexpr int TILE_OUTPUTS = GATED ? STRIP_ROWS : TILE_ROWS;
constexpr int ROW_CHUNKS = ROW_STRIPS * STRIP_CHUNKS;
constexpr int THREAD_CHUNKS = (ROW_CHUNKS + THREADS - 1) / THREADS;

struct Arguments {
  Gemm gemm;  // its `x` is float if NORMED
  const float* norm;
  half* normalized;  // receives the normed token, unless it is null
  int block_tiles;
  float epsilon;
};

struct Shared {
  u8 slots[WARPS][SLOTS][SLOT_BYTES];
  uint4 x[ROW_CHUNKS];
  u64 counters[WARPS][SLOTS];

  // The sums follow this struct, TILE_ROWS for each item.
  DEVICE float* sums() { return reinterpret_cast<float*>(this + 1); }
};
static_assert(sizeof(Shared) == FIXED_BYTES, "gemv.py must agree on the size of shared memory");

// A block's tiles.
struct Tiles {
  const Matrix& matrix;
  int first, count;
  float first_update;  // that of the warp's first tile, which is read together with the token

  // Returns what an adapter adds to this lane's sum of a tile.
  DEVICE float update(const Gemm& gemm, int tile) const {
    const Matrix& own = GATED ? gemm.matrices[lane_index() / STRIP_ROWS % 2] : matrix;
    return gemm.update(own, 0, (first + tile) * TILE_OUTPUTS + lane_index() % TILE_OUTPUTS);
  }
};

// Waits for the earlier kernels, and brings the token to shared memory, padded with zeros.
DEVICE void stage_token(const Arguments& args, Tiles& tiles, Shared& shared) {
  const int columns = args.gemm.columns;
  const auto each_chunk = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < THREAD_CHUNKS; i++)
      if (const int column = (i * THREADS + threadIdx.x) * CHUNK; column < columns) visit(i, column);
  };
  uint4 pairs[THREAD_CHUNKS] = {};
  if constexpr (NORMED) {
    Chunk weights[THREAD_CHUNKS], values[THREAD_CHUNKS];
    each_chunk([&](int i, int column) { weights[i] = Chunk::load(args.norm + column); });
    begin_kernel();
    const float* x = reinterpret_cast<const float*>(args.gemm.x);
    each_chunk([&](int i, int column) { values[i] = Chunk::load(x + column); });
    float squares = 0;
    each_chunk([&](int i, int) { squares += values[i].sum_of_squares(); });
    const float scale = rsqrtf(reduce_block<THREADS>(squares, Sum()) / columns + args.epsilon);
    each_chunk([&](int i, int) { pairs[i] = values[i].times(weights[i].times(scale)).pairs(); });
    if (args.normalized && blockIdx.x == 0)
      each_chunk([&](int i, int column) { at<uint4>(args.normalized + column) = pairs[i]; });
  } else {
    begin_kernel();
    each_chunk([&](int i, int column) { pairs[i] = at<uint4>(args.gemm.x + column); });
  }
#ifdef LOW_RANK
  if (warp_index() < tiles.count) tiles.first_update = tiles.update(args.gemm, warp_index());
#endif
#pragma unroll
  for (int i = 0; i < THREAD_CHUNKS; i++)
    if (const int chunk = i * THREADS + threadIdx.x; chunk < ROW_CHUNKS) shared.x[chunk] = pairs[i];
  __syncthreads();
}

// All 8 tokens of the `mma` are the one at `x`. Even lanes return their upper row's sum, and odd lanes their
// lower row's.
template <class Upper, class Lower>
DEVICE float multiply_item(const u8* slot, const uint4* x) {
  Upper upper;
  Lower lower;
  load_strip<false>(upper, slot, lane_index());
  load_strip<false>(lower, slot + Upper::STRIP_BYTES, lane_index());
  float sums[2][4] = {};  // two chains, which overlap
#pragma unroll
  for (int group = 0; group < STRIP_GROUPS; group++)
    multiply_group(sums[group % 2], upper.decode(group), lower.decode(group),
                   x[group * ROW_LANES + own_chunk()]);
  return lane_index() % 2 ? sums[0][2] + sums[1][2] : sums[0][0] + sums[1][0];
}

template <class Formats>
DEVICE void multiply(const Arguments& args, Tiles& tiles, Shared& shared) {
  using Upper = typename Formats::Upper;
  using Lower = typename Formats::Lower;
  const u32 items = tiles.count * ROW_STRIPS, warp = uniform(warp_index());
  const int last_strip_row = (tiles.matrix.rows - 1) / STRIP_ROWS;
  const u8 *uppers = tiles.matrix.strips, *lowers = GATED ? args.gemm.matrices[1].strips : uppers;
  const auto fetch = [&](u32 item, int slot) {
    const int tile = tiles.first + item / ROW_STRIPS, strip = item % ROW_STRIPS;
    const u32 upper = (GATED ? tile : 2 * tile) * ROW_STRIPS + strip;
    const u32 lower = (GATED ? tile : min(2 * tile + 1, last_strip_row)) * ROW_STRIPS + strip;
    copy_two_runs(shared.slots[warp][slot], uppers + u64(upper) * Upper::STRIP_BYTES, Upper::STRIP_BYTES,
                  lowers + u64(lower) * Lower::STRIP_BYTES, Lower::STRIP_BYTES, item < items,
                  &shared.counters[warp][slot]);
  };
  if (lane_index() < SLOTS) prepare_rounds(&shared.counters[warp][lane_index()], 1);
  __syncwarp();
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) fetch(warp + slot * WARPS, slot);
  args.gemm.prefetch_updates(tiles.matrix, tiles.first * TILE_OUTPUTS, tiles.count * TILE_OUTPUTS,
                             threadIdx.x, THREADS);
  Formats::stage(THREADS);
  stage_token(args, tiles, shared);

  int slot = 0, lap = 0;
#pragma unroll 1
  for (u32 item = warp; item < items; item += WARPS) {
    await_round<SLOTS - 1>(&shared.counters[warp][slot], lap);
    __syncwarp();
    const float sum =
        multiply_item<Upper, Lower>(shared.slots[warp][slot], shared.x + item % ROW_STRIPS * STRIP_CHUNKS);
    if (own_chunk() < 2)
      shared.sums()[item * TILE_ROWS + own_chunk() * STRIP_ROWS + lane_index() / ROW_LANES] = sum;
    __syncwarp();  // the slot has been read
    fetch(item + SLOTS * WARPS, slot);
    if (++slot == SLOTS) slot = 0, lap++;
  }
}

// A warp takes a tile, and each half of the warp adds up every other strip.
DEVICE void write_outputs(const Gemm& gemm, const Tiles& tiles, const float* sums) {
  for (int tile = warp_index(); tile < tiles.count; tile += WARPS) {
    const float* own = sums + tile * ROW_STRIPS * TILE_ROWS + lane_index();
    float sum = 0;
#pragma unroll
    for (int strip = 0; strip < ROW_STRIPS; strip += 2)
      if (strip + 1 < ROW_STRIPS || lane_index() < TILE_ROWS) sum += own[strip * TILE_ROWS];
    sum += __shfl_xor_sync(ALL_LANES, sum, TILE_ROWS);
#ifdef LOW_RANK
    sum += tile < WARPS ? tiles.first_update : tiles.update(gemm, tile);
#endif
    if (GATED) sum = glu(sum, __shfl_xor_sync(ALL_LANES, sum, STRIP_ROWS));
    const int row = (tiles.first + tile) * TILE_OUTPUTS + lane_index(),
              column = tiles.matrix.first_output + row;
    if (lane_index() < TILE_OUTPUTS && row < tiles.matrix.rows)
      write_output<SATURATES>(gemm.output, gemm.out, column, gemm.bias ? sum + gemm.bias[column] : sum);
  }
}

KERNEL(gemv, THREADS, RESIDENT_BLOCKS, Arguments) {
  Shared& shared = at<Shared>(dynamic_shared());
  const Matrix& matrix = args.gemm.matrix_of(blockIdx.x);
  const int first = (blockIdx.x - matrix.first_block) * args.block_tiles;
  Tiles tiles{matrix, first, min(args.block_tiles, ceil_div(matrix.rows, TILE_OUTPUTS) - first)};
  with_formats<FORMATS>(matrix.format,
                        [&](auto formats) { multiply<decltype(formats)>(args, tiles, shared); });
  __syncthreads();
  write_outputs(args.gemm, tiles, shared.sums());
}
