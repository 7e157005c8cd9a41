// A slab is what Hopper's warp-group instructions read from shared memory: SLAB_TOKENS rows of 64 halves.
#pragma once
#include "common.cuh"

constexpr int SLAB_COLUMNS = 64;
constexpr int SLAB_CHUNKS = SLAB_COLUMNS / CHUNK;
constexpr int SLAB_ROW_BYTES = SLAB_COLUMNS * sizeof(half);
constexpr int SLAB_ALIGNMENT = SLAB_CHUNKS * SLAB_ROW_BYTES;

// Where a row keeps a chunk.
DEVICE u32 swizzled(u32 chunk, u32 row) { return (chunk ^ row) % SLAB_CHUNKS; }
