// The second half of a low-rank update: each matrix's B, and the products with A that it multiplies.
#pragma once
#include "common.cuh"

constexpr int MAX_UPS = 4;

struct Up {
  const half* rows;  // plain rows of `rank` columns
  int first, rank;   // its columns of `reduced`, which come in whole chunks
};

struct LowRank {
  Up ups[MAX_UPS];
  const half* reduced;
  int stride;

  // Brings some rows of an up matrix to L2. The caller is number `taker` of `takers` threads.
  DEVICE void prefetch(int index, int first_row, int count, int taker, int takers) const {
    constexpr int LINE = 64;
    const Up& up = ups[index];
    for (int offset = taker * LINE; offset < count * up.rank; offset += takers * LINE)
      prefetch_line(up.rows + first_row * up.rank + offset);
  }

  // Returns what is to be added to one result.
  DEVICE float update(int index, int token, int row) const {
    const Up& up = ups[index];
    const half *weights = up.rows + row * up.rank, *inputs = reduced + token * stride + up.first;
    float sum = 0;
#pragma unroll 1
    for (int column = 0; column < up.rank; column += 2 * CHUNK) {
      const int next = column + CHUNK < up.rank ? column + CHUNK : column;  // Four loads can then overlap.
      const Chunk low = Chunk::load(weights + column).times(Chunk::load(inputs + column));
      const Chunk high = Chunk::load(weights + next).times(Chunk::load(inputs + next));
#pragma unroll
      for (int i = 0; i < CHUNK; i++) sum += next > column ? low[i] + high[i] : low[i];
    }
    return sum;
  }
};
