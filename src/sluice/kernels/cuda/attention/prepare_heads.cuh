// The kernel that runs before attention, unless attention is FUSED.
#pragma once
#include "attention_work.cuh"

// A block takes one token: it stores the keys and values, and rotates the queries in place.
KERNEL(prepare_heads, THREADS, 1, Heads) {
  begin_kernel();
  const int row = blockIdx.x, kv_entry = args.rows[row].kv_entry;
  if (kv_entry == PADDING) return;
  const int fresh = args.fresh_heads();
  each_head_chunk(2 * fresh + args.heads, warp_index(), WARPS, [&](int item, int first_column, bool exists) {
    const int kind = item < fresh ? KEY : item < 2 * fresh ? VALUE : QUERY, head = item - kind * fresh;
    args.read(exists, row, kind, head, first_column, [&](const Chunk& values, int column) {
      const EncodedChunk encoded(values);
      __syncwarp();  // a chunk is read by two lanes
      if (exists && kind == QUERY) values.store(args.produced(row, kind, head) + column);
      else if (exists) encoded.store(args.cached(kv_entry, kind, head), column);
    });
  });
}
