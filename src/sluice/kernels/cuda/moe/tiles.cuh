// The tiles that dispatch.cu hands to grouped.cu. An item is one slot of one token, numbered token * slots +
// slot.
#pragma once
#include "common.cuh"

constexpr int SHARED_EXPERT = -1;

// Up to a block's worth of the items that chose one matrix: entries `first` and on of the sorted list.
struct alignas(16) Tile {
  int matrix, first, count;
  int expert;  // its number or SHARED_EXPERT; `matrix` is an offloaded expert's place in VRAM

  DEVICE bool shared() const { return expert == SHARED_EXPERT; }
};

// The routed experts' biases, each [experts, rows]: those of gate and up, or that of down twice.
struct Biases {
  const float *upper, *lower;

  // Starts a lane's sums from the biases of its neighbouring outputs, of which `first` is the first. A tile
  // of rows gives the lane one output if IS_GATED, and otherwise two.
  template <bool IS_GATED, int ROW_TILES, int GROUPS>
  DEVICE void start(float (&sums)[ROW_TILES][GROUPS][4], int expert, int rows, int first) const {
    if (first >= rows) return;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      const int index = expert * rows + first + (IS_GATED ? tile : 2 * tile);
      const float above = upper[index], below = lower[index + !IS_GATED];
#pragma unroll
      for (auto& own : sums[tile]) own[0] = own[1] = above, own[2] = own[3] = below;
    }
  }
};

// An item's weighted result is divided by this to fit float16, since a residual stream can exceed HALF_MAX.
constexpr float RESULT_UNIT = 16.0f;
