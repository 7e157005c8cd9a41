// A GEMM of quantized weights and many tokens, on Hopper's warp-group tensor instructions.
//
// A block owns SMEM_TILE_TOKENS tokens, and each of its warps an upper and a lower strip's rows, which it
// decodes in registers. The tokens' inputs, as wgmma_inputs.cu left them, pass through shared memory
// STAGE_COLUMNS at a time, STAGES deep. While the tensor cores take one shared-memory tile of columns, the
// warps decode the next.
//
// The grid is (token tiles, row blocks, splits). With SPLITS the columns may be divided between blocks
// (split-K). Each stores its sums, and the last to finish adds them in order.
#include "matrices.cuh"
#include "smem_tile.cuh"
#include "split_k.cuh"

constexpr int FETCH_DISTANCE = 2;  // how many strips ahead weights are prefetched into L2
constexpr int WARPS = 4 * WARPGROUPS;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_OUTPUTS = WARPS * STRIP_ROWS * (GATED ? 1 : 2);
constexpr int TOKEN_GROUPS = SMEM_TILE_TOKENS / GROUP_TOKENS;
constexpr int SMEM_TILE_BYTES = SMEM_TILE_TOKENS * SMEM_TILE_ROW_BYTES;
constexpr int STRIP_SMEM_TILES = STRIP_COLUMNS / SMEM_TILE_COLUMNS;
constexpr int STAGE_SMEM_TILES = STAGE_COLUMNS / SMEM_TILE_COLUMNS;
constexpr int STAGE_BYTES = STAGE_SMEM_TILES * SMEM_TILE_BYTES;
constexpr int STAGES_AHEAD = STAGES - 2;  // the tensor cores may still read the stage before the current one

struct Arguments {
  Gemm gemm;
  float4* partials;
  int* finished;  // a counter of finished splits for each tile, initially zero
};

using Sums = float[TOKEN_GROUPS][4];

// The ring of stages in shared memory.
struct Inputs {
  const u8* source;  // the address of the next stage to fetch
  u8* buffers;
  u64* counters;
  int unfetched, fetching = 0, current = -1, lap = 0;

  DEVICE Inputs(const Gemm& gemm, int first_strip, int end_strip) {
    __shared__ u64 rounds[STAGES];
    const int row_strips = ceil_div(gemm.columns, STRIP_COLUMNS);
    const u64 first_smem_tile = (u64(blockIdx.x) * row_strips + first_strip) * STRIP_SMEM_TILES;
    source = reinterpret_cast<const u8*>(gemm.x) + first_smem_tile * SMEM_TILE_BYTES;
    buffers = aligned_shared(SMEM_TILE_ALIGNMENT), counters = rounds;
    unfetched = (end_strip - first_strip) * (STRIP_SMEM_TILES / STAGE_SMEM_TILES);
    if (threadIdx.x < STAGES) prepare_rounds(counters + threadIdx.x, 1);
    __syncthreads();
  }

  DEVICE void fetch() {
    if (warp_index() == 0)
      copy_run(buffers + fetching * STAGE_BYTES, source, unfetched > 0 ? STAGE_BYTES : 0,
               counters + fetching);
    source += STAGE_BYTES, unfetched--, fetching = fetching + 1 < STAGES ? fetching + 1 : 0;
  }

  // Returns the next shared-memory tile. Tiles come in order, and `index` counts them within a strip.
  DEVICE const half* smem_tile(int index) {
    if (index % STAGE_SMEM_TILES == 0) {
      if (++current == STAGES) current = 0, lap++;
      await_round<STAGES_AHEAD - 1>(counters + current, lap);
      __syncthreads();
    }
    return &at<half>(buffers + current * STAGE_BYTES + index % STAGE_SMEM_TILES * SMEM_TILE_BYTES);
  }
};

template <class Formats>
DEVICE void multiply(const Gemm& gemm, const Matrix& matrix, int first_row, Sums& sums) {
  constexpr int SMEM_TILE_GROUPS = SMEM_TILE_COLUMNS / GROUP_COLUMNS;
  const int row_strips = ceil_div(gemm.columns, STRIP_COLUMNS), strip_row = first_row / STRIP_ROWS;
  const int first = blockIdx.z * row_strips / gridDim.z, end = (blockIdx.z + 1) * row_strips / gridDim.z;
  Halves<typename Formats::Upper, 1, 1, false> upper(matrix, strip_row, row_strips);
  Halves<typename Formats::Lower, 1, 1, false> lower(GATED ? gemm.matrices[1] : matrix, strip_row + !GATED,
                                                     row_strips);
  upper.start(first, end);
  lower.start(first, end);
  const auto fetch_strips = [&](int strip, int count) {
    if (lane_index() || count <= 0) return;
    prefetch_run(upper.rows[0] + strip * Formats::Upper::STRIP_BYTES, count * Formats::Upper::STRIP_BYTES);
    prefetch_run(lower.rows[0] + strip * Formats::Lower::STRIP_BYTES, count * Formats::Lower::STRIP_BYTES);
  };
  fetch_strips(first + 1, min(FETCH_DISTANCE, end - first - 1));
  Formats::stage(THREADS);
  Inputs inputs(gemm, first, end);
  begin_kernel();
  for (int stage = 0; stage < STAGES_AHEAD; stage++) inputs.fetch();

#pragma unroll 1
  for (int strip = first; strip < end; strip++) {
    const int later = strip + 1 + FETCH_DISTANCE;
    fetch_strips(later, later < end);
#pragma unroll
    for (int index = 0; index < STRIP_SMEM_TILES; index++) {
      uint4 weights[2 * SMEM_TILE_GROUPS];
#pragma unroll
      for (int group = 0; group < SMEM_TILE_GROUPS; group++) {
        const uint4 u = upper.current[0].decode(index * SMEM_TILE_GROUPS + group);
        const uint4 l = lower.current[0].decode(index * SMEM_TILE_GROUPS + group);
        weights[2 * group] = {u.x, l.x, u.y, l.y}, weights[2 * group + 1] = {u.z, l.z, u.w, l.w};
      }
      if (index + 1 == STRIP_SMEM_TILES) upper.advance(strip, end), lower.advance(strip, end);
      const half* smem_tile = inputs.smem_tile(index);
      settle(weights), open_batch();
#pragma unroll
      for (int step = 0; step < 2 * SMEM_TILE_GROUPS; step++)
        wgmma<false>(sums, weights[step], smem_tile + step * MMA_SIZE);
      close_batch();
      if (index % STAGE_SMEM_TILES == 0) inputs.fetch();
      await_batches<1>();
    }
  }
  await_batches<0>(), settle(sums);
}

template <int OUTPUT>
DEVICE void write_outputs(const Gemm& gemm, const Matrix& matrix, int first_row, const Sums& sums) {
  const int first_token = blockIdx.x * SMEM_TILE_TOKENS + lane_index() % ROW_LANES * 2;
#pragma unroll
  for (int lower = 0; lower < (GATED ? 1 : 2); lower++) {
    const int row = first_row + lower * STRIP_ROWS + lane_index() / ROW_LANES;
    if (row >= matrix.rows) return;
    const int column = matrix.first_output + row;
    const float bias = gemm.bias ? gemm.bias[column] : 0;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_GROUPS; i++) {
      const int token = first_token + i / 2 * GROUP_TOKENS + i % 2;
      const float* own = sums[i / 2] + i % 2;
      const float value = GATED ? glu(own[0], own[2]) : own[2 * lower] + bias;
      if (token < gemm.tokens)
        write_output<SATURATES>(OUTPUT, gemm.out, u64(token) * gemm.out_columns + column, value);
    }
  }
}

KERNEL(multiply_smem_tiles, THREADS, RESIDENT_BLOCKS, Arguments) {
  const Gemm& gemm = args.gemm;
  const Matrix& matrix = gemm.matrix_of(blockIdx.y);
  const int first_row =
      (blockIdx.y - matrix.first_block) * BLOCK_OUTPUTS + warp_index() * (BLOCK_OUTPUTS / WARPS);
  Sums sums = {};
  with_formats<FORMATS>(matrix.format,
                        [&](auto formats) { multiply<decltype(formats)>(gemm, matrix, first_row, sums); });
  if (SPLITS && gridDim.z > 1) {
    const int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float4* partials = args.partials + u64(tile) * gridDim.z * TOKEN_GROUPS * THREADS;
    if (!merge_splits<THREADS, TOKEN_GROUPS>(sums, partials, args.finished + tile, blockIdx.z, gridDim.z))
      return;
  }
  if (GATED || gemm.output == STORE_HALF)
    write_outputs<STORE_HALF>(gemm, matrix, first_row, sums);
  else if (gemm.output == STORE_FLOAT)
    write_outputs<STORE_FLOAT>(gemm, matrix, first_row, sums);
  else
    write_outputs<ADD_FLOAT>(gemm, matrix, first_row, sums);
}
