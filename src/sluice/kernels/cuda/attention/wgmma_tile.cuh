// The counterpart of half_tile.cuh for Hopper's warp-group instructions: 64 keys and their values in
// shared-memory tiles of 64 columns, which the tensor cores read directly.
#pragma once
#include "attention_work.cuh"
#include "smem_tile.cuh"

static_assert(KEY_TILE == SMEM_TILE_TOKENS && WARP_KEYS == KEY_TILE && (WIDE || VALUE_WARPS == 1) &&
              WARP_TILES == 1 && ROW_WARPS % 4 == 0);

struct WgmmaTile {
  static constexpr int INTERLEAVED = 1, SMEM_TILES = HEAD_SIZE / SMEM_TILE_COLUMNS;
  static constexpr int SMEM_TILE_STEPS = SMEM_TILE_COLUMNS / MMA_SIZE;

  uint4 kv_entries[CACHED_KINDS][SMEM_TILES][KEY_TILE][SMEM_TILE_CHUNKS];

  // Starts to copy the keys or the values, and zeroes those past the last key.
  DEVICE void fetch(const Arguments& args, const Work& work, const Page& page, int first_key, int kind) {
    const int stored = work.end_key - first_key;
    const Codes* source = page.kv_entry(args, work, kind, first_key).codes;
    deal<KEY_TILE * HEAD_CHUNKS, THREADS>(threadIdx.x, [&](u32 chunk) {
      const u32 key = chunk / HEAD_CHUNKS;
      if (kind == VALUE && chunk % HEAD_CHUNKS * CHUNK >= VALUE_SIZE) return;
      uint4& target = kv_entries[kind][chunk % HEAD_CHUNKS / SMEM_TILE_CHUNKS][key][swizzled(chunk, key)];
      if (int(key) < stored)
        copy_async(&target, source + chunk);
      else
        target = {};
    });
  }

  DEVICE void fetch(const Arguments& args, const Work& work, const Page& page, int first_key) {
    fetch(args, work, page, first_key, KEY);
    if (!ALTERNATES) fetch(args, work, page, first_key, VALUE);
  }

  static DEVICE int first_smem_tile() { return WIDE ? uniform(first_warp_column() / SMEM_TILE_COLUMNS) : 0; }

  DEVICE void score(const Queries& queries, float (&scores)[KEY_TILE / 8][4]) const {
    const half* own =
        &queries[first_warp_query() + lane_index() % 16][first_warp_column() + lane_index() / 16 * 8];
    const auto* keys = kv_entries[KEY] + first_smem_tile();
    uint4 operands[WARP_COLUMNS / MMA_SIZE];
#pragma unroll
    for (int step = 0; step < WARP_COLUMNS / MMA_SIZE; step++)
      operands[step] = load_fragments(own + step * MMA_SIZE);
    settle(scores), open_batch();
#pragma unroll
    for (int step = 0; step < WARP_COLUMNS / MMA_SIZE; step++)
      wgmma<false>(scores, operands[step], &keys[step / SMEM_TILE_STEPS][0][step % SMEM_TILE_STEPS * 2]);
    close_batch(), await_batches<0>(), settle(scores);
  }

  DEVICE void add_values(const uint4 (&weights)[KEY_TILE / MMA_SIZE],
                         float (&values)[WARP_VALUES / 8][4]) const {
    const auto* source = kv_entries[VALUE] + first_smem_tile();
    settle(weights), settle(values), open_batch();
#pragma unroll
    for (int step = 0; step < KEY_TILE / MMA_SIZE; step++)
#pragma unroll
      for (int smem_tile = 0; smem_tile < WARP_VALUES / SMEM_TILE_COLUMNS; smem_tile++)
        wgmma<true>(values + smem_tile * SMEM_TILE_CHUNKS, weights[step], source[smem_tile][step * MMA_SIZE]);
    close_batch(), await_batches<0>(), settle(values);
  }
};
