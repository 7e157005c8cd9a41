// How both operands of an INT8 matmul are rounded. benchmarks/int8_rounding.py states it in PyTorch.
//
// Activations have outlier channels, which would take up all of a byte's range. So each channel of the input
// is first divided by a factor, and the weights' column is multiplied by it. Then both sides are rotated by
// the same Hadamard matrix, which spreads what is left of an outlier over 64 columns. Neither step changes
// the matmul's result. Last, every 256 columns of a row or a token are rounded to bytes with a scale of their
// own.
//
// The 64 columns that are rotated together are one lane's share of a strip, so no value leaves its thread.
#pragma once
#include "strip.cuh"

constexpr int LANE_COLUMNS = STRIP_COLUMNS / ROW_LANES;
constexpr int LANE_PAIRS = LANE_COLUMNS / 2;
constexpr int LANE_VECTORS = LANE_COLUMNS / sizeof(uint4);

// One lane's share of 256 rounded columns, and the value of a code of 1.
struct RoundedShare {
  uint4 codes[LANE_VECTORS];
  float scale;
};

// One token's 256 rounded columns. Its odd size and its order spread a warp's reads over all the banks.
struct RoundedStrip {
  uint4 codes[ROW_LANES * LANE_VECTORS];
  float scale;

  static DEVICE int place(int vector) { return vector / 2 * 2 * ROW_LANES + 2 * own_chunk() + vector % 2; }
};

// The rounded inputs of a matmul.
struct RoundedInputs {
  RoundedStrip* strips;  // [strips in a row, tokens]
  half* weight_factors;  // one per column, padded to whole strips
  int tokens;
};

// Multiplies `values(group)` by `factors(group)`, both chunks of float16, then rotates and rounds them. The
// rotation is not normalized, so it multiplies a vector's norm by 8. If a sum exceeds HALF_MAX, or a value is
// NaN, the scale is not finite. The whole warp must call it.
template <class Values, class Factors>
DEVICE RoundedShare rotate_and_round(Values values, Factors factors) {
  u32 pairs[LANE_PAIRS];
#pragma unroll
  for (int group = 0; group < STRIP_GROUPS; group++) {
    const uint4 v = values(group), f = factors(group);
    const u32 first = pair_multiply(v.x, f.x), third = pair_multiply(v.z, f.z);
    u32* own = pairs + 4 * group;
    own[0] = pair_fma(v.y, f.y, first), own[1] = pair_fma(pair_negate(v.y), f.y, first);
    own[2] = pair_fma(v.w, f.w, third), own[3] = pair_fma(pair_negate(v.w), f.w, third);
  }
#pragma unroll
  for (int distance = 2; distance < LANE_PAIRS; distance *= 2)
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; i++)
      if (!(i & distance)) {
        const u32 a = pairs[i], b = pairs[i + distance];
        pairs[i] = pair_add(a, b), pairs[i + distance] = pair_subtract(a, b);
      }
  constexpr u32 ONE_AND_MINUS_ONE = PAIR_ONE | PAIR_SIGNS << 16;
  u32 largest[2];
#pragma unroll
  for (int i = 0; i < LANE_PAIRS; i++) {
    pairs[i] = pair_fma(pair_repeat(pairs[i], 1), ONE_AND_MINUS_ONE, pair_repeat(pairs[i], 0));
    largest[i % 2] = i < 2 ? pairs[i] : pair_largest_magnitude(largest[i % 2], pairs[i]);
  }
  const u32 both = pair_largest_magnitude(largest[0], largest[1]);
  const half peak = reduce_lanes<ROW_LANES>(max(both >> 16, both & 0xffff), Largest());

  // Adding 1,536 rounds a float16 to an integer, and leaves that in the low byte as a two's complement.
  constexpr u32 PAIR_1536 = 0x6600 * BOTH;
  const half inverse = to_half(__fdividef(127.0f, to_float(peak)));
  const auto word = [&](int index) {
    const u32 first = pair_fma(pairs[2 * index], pair_repeat(inverse, 0), PAIR_1536);
    return __byte_perm(first, pair_fma(pairs[2 * index + 1], pair_repeat(inverse, 0), PAIR_1536), 0x6420);
  };
  RoundedShare share;
#pragma unroll
  for (int i = 0; i < LANE_VECTORS; i++)
    share.codes[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
  share.scale = __fdividef(1.0f, to_float(inverse));
  return share;
}
