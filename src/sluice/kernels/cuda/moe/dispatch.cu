// The kernels before and after an MoE layer's grouped GEMMs: sorting tokens by expert, and adding results.
//
// `sort_items` is one block, with a thread for each expert. The order of an expert's items varies from run to
// run, and no result depends on it. `add_results` gives a block one token, and a thread one chunk at a time.
#include "step.cuh"
#include "tiles.cuh"

constexpr int SORT_THREADS = 1024;  // also the most experts that can be sorted
constexpr int ADD_THREADS = 256;

enum Tiled : int { ROUTED_ONLY, ALL_EXPERTS, SHARED_ONLY };  // which experts get tiles

struct SortArguments {
  const int *choices, *places;
  int* items;
  Tile* tiles;
  int rows, used, slots, tile_items, max_tiles;
  Tiled tiled;
};

// Returns the exclusive prefix sum over the block's threads, and sets `total` to the sum over all.
DEVICE int sum_before(int value, int& total) {
  __shared__ int of_warp[SORT_THREADS / WARP];
  const int within = running_sum(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane_index() == WARP - 1) of_warp[warp_index()] = within;
  __syncthreads();
  const int warps = running_sum(of_warp[lane_index()]);
  total = __shfl_sync(ALL_LANES, warps, WARP - 1);
  return __shfl_sync(ALL_LANES, warps, warp_index()) - of_warp[warp_index()] + within - value;
}

KERNEL(sort_items, SORT_THREADS, 1, SortArguments) {
  __shared__ int ends[SORT_THREADS];
  const int expert = threadIdx.x, choices = args.rows * args.used;
  ends[expert] = 0;
  begin_kernel();
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < choices; i += SORT_THREADS)
    if (const int choice = args.choices[i]; choice != PADDING) atomicAdd(ends + choice, 1);
  __syncthreads();

  const int chosen = ends[expert],
            place = chosen && args.tiled != SHARED_ONLY ? place_of(args.places, expert) : PADDING;
  const int count = place == PADDING ? 0 : chosen;
  int routed_items, routed_tiles;
  const int first = ends[expert] = sum_before(chosen, routed_items);
  const int first_tile = sum_before(ceil_div(count, args.tile_items), routed_tiles);
  for (int done = 0; done < count; done += args.tile_items)
    args.tiles[first_tile + done / args.tile_items] = {place, first + done,
                                                       min(args.tile_items, count - done), expert};
#pragma unroll 4
  for (int i = threadIdx.x; i < choices; i += SORT_THREADS)
    if (const int choice = args.choices[i]; choice != PADDING)
      args.items[atomicAdd(ends + choice, 1)] = i / args.used * args.slots + i % args.used;

  // Padding rows come last, so the shared expert's items are those of the first rows. Other tiles are empty.
  const int shared_items = args.tiled != ROUTED_ONLY ? routed_items / args.used : 0;
  for (int token = threadIdx.x; token < shared_items; token += SORT_THREADS)
    args.items[routed_items + token] = token * args.slots + args.used;
  for (int tile = routed_tiles + threadIdx.x; tile < args.max_tiles; tile += SORT_THREADS) {
    const int done = (tile - routed_tiles) * args.tile_items;
    args.tiles[tile] = {0, routed_items + done, max(0, min(args.tile_items, shared_items - done)),
                        SHARED_EXPERT};
  }
}

struct AddArguments {
  const half* results;  // [rows, slots, columns]
  const int *choices, *places;
  float* out;
  int used, slots, columns;
};

KERNEL(add_results, ADD_THREADS, 1, AddArguments) {
  begin_kernel();
  const u64 token = blockIdx.x;
  if (args.choices[token * args.used] == PADDING) return;
  for (int column = threadIdx.x * CHUNK; column < args.columns; column += ADD_THREADS * CHUNK) {
    float* out = args.out + token * args.columns + column;
    Chunk sum = Chunk::load(out);
#pragma unroll 3
    for (int slot = 0; slot < args.slots; slot++) {
      if (args.places && slot < args.used && args.places[args.choices[token * args.used + slot]] == PADDING)
        continue;
      const Chunk result = Chunk::load(args.results + (token * args.slots + slot) * args.columns + column);
#pragma unroll
      for (int i = 0; i < CHUNK; i++) sum[i] += result[i] * RESULT_UNIT;
    }
    sum.store(out);
  }
}
