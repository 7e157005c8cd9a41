// mma.m16n8k16 and ldmatrix, by the fragment layouts in the PTX manual.
#include "ptx.cuh"

void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  constexpr int PAIRS = 6, FIRST_B = 4;
  const u32 pairs[PAIRS] = {a0, a1, a2, a3, b0, b1};
  float own[2 * PAIRS];
  for (int i = 0; i < 2 * PAIRS; i++) own[i] = member(pairs[i / 2], i % 2);
  const Offer* lanes = exchange(own, sizeof(own));
  const auto element = [&](int line, int pair, int k) {
    return __uint_as_float(lanes[line * 4 + k % 8 / 2].words[2 * pair + k % 2]);
  };
  for (int i = 0; i < 4; i++) {
    const int row = own_lane() / 4, lower = i / 2, column = own_lane() % 4 * 2 + i % 2;
    float sum = sums[i];
#pragma GCC unroll 16
    for (int k = 0; k < 16; k++)
      sum += element(row, lower + k / 8 * 2, k) * element(column, FIRST_B + k / 8, k);
    sums[i] = sum;
  }
}

static uint4 load_matrices(const void* row, bool transposed) {
  const uint4 own = *static_cast<const uint4*>(row);
  const Offer* rows = exchange(&own, sizeof(own));
  u32 fragments[4] = {};
  for (int matrix = 0; matrix < 4; matrix++)
    for (int i = 0; i < 2; i++) {
      const int major = own_lane() / 4, minor = own_lane() % 4 * 2 + i;
      const int r = transposed ? minor : major, c = transposed ? major : minor;
      fragments[matrix] |= (rows[matrix * 8 + r].words[c / 2] >> c % 2 * 16 & 0xffff) << 16 * i;
    }
  return {fragments[0], fragments[1], fragments[2], fragments[3]};
}

uint4 load_fragments(const void* row) { return load_matrices(row, false); }
uint4 load_fragments_transposed(const void* row) { return load_matrices(row, true); }
