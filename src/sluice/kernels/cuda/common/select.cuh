// Finds the top k of a block's keys, in a time that does not depend on their distribution.
//
// k is at most the number of warps, so no wanted key lies below the least of the warps' maxima. Each warp
// lists its own keys down to that bound, and the list is sorted by counting larger keys.
#pragma once
#include "common.cuh"

constexpr int SELECT_WARPS = 16, SELECT_THREADS = SELECT_WARPS * WARP;
constexpr u64 NO_KEY = 0;  // all other keys are distinct

DEVICE u64 warp_largest_key(u64 key) {
  const u32 high = warp_largest(key >> 32);
  return u64(high) << 32 | warp_largest(key >> 32 == high ? u32(key) : 0);
}

template <int KEYS>
DEVICE u64 largest_below(const u64 (&keys)[KEYS], u64 limit) {
  u64 own = NO_KEY;
#pragma unroll
  for (int i = 0; i < KEYS; i++) own = keys[i] < limit && keys[i] > own ? keys[i] : own;
  return warp_largest_key(own);
}

// A selection lives in shared memory and can be used once.
template <int WARPS>
struct SelectionAmong {
  u64 chosen[WARPS];  // largest first, then NO_KEY
  u64 of_warp[WARPS], listed[WARPS * WARPS];
  int size;

  // The whole block must call it, and may then read `chosen`.
  template <int KEYS>
  DEVICE void choose(const u64 (&keys)[KEYS], int count) {
    u64 next = largest_below(keys, ~NO_KEY), own = NO_KEY;
    if (lane_index() == 0) of_warp[warp_index()] = next, chosen[warp_index()] = NO_KEY;
    if (threadIdx.x == 0) size = 0;
    __syncthreads();
    const u64 least = max(NO_KEY + 1, ~warp_largest_key(~of_warp[lane_index() % WARPS]));
    int found = 0;
    for (; found < count && next >= least; found++, next = largest_below(keys, next))
      if (lane_index() == found) own = next;
    const int first = __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(&size, found) : 0, 0);
    if (lane_index() < found) listed[first + lane_index()] = own;
    __syncthreads();
    if (const int total = size; int(threadIdx.x) < total) {
      const u64 key = listed[threadIdx.x];
      int larger = 0;
#pragma unroll 8
      for (int i = 0; i < total; i++) larger += listed[i] > key;
      if (larger < count) chosen[larger] = key;
    }
    __syncthreads();
  }
};

using Selection = SelectionAmong<SELECT_WARPS>;
