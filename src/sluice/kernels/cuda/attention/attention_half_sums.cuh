// One warp's flash attention for 16 query rows, with float16 sums in the tensor cores. A GeForce computes
// those twice as fast as float32 sums. No float16 sum outlives a tile of KEY_TILE keys, or can overflow:
//
// - Every partial sum of a score is watched. If one is too large to be precise, the warp computes the tile's
//   scores again with float32 sums, and keeps to those for as long as its scores stay large.
// - A tile's weights are scaled to add up to a little less than one. Multiplying them by the values then
//   gives a mean, which is no larger than the values themselves, and it is added to float32 sums.
//
// The warp takes WARP_COLUMNS columns of the queries and keys, and WARP_VALUES of the values. The first
// HELD_COLUMNS of its queries stay in registers, and the others in shared memory.
#pragma once
#include "attention_work.cuh"
#include "fragments.cuh"
#include "integers.cuh"

constexpr int QUERY_STEPS = WARP_COLUMNS / MMA_SIZE, HELD_STEPS = HELD_COLUMNS / MMA_SIZE;
constexpr int SHARED_STEPS = QUERY_STEPS - HELD_STEPS;

using KeyTile = half[KEY_TILE][HEAD_SIZE + CHUNK];  // the padding spreads rows over the banks
using ValueTile = half[KEY_TILE][VALUE_SIZE + CHUNK];
using TileScores = float[KEY_TILE / 8][4];

// Queries are multiplied by a power of two, so that a sum of 2 stands for a score between 32 and 64. One bit
// of a float16 then tells whether it is that large, infinite or NaN. A WIDE head's score is made of twice as
// many sums, so each may be only half as large.
constexpr float SCORE_UNIT = WIDE ? 8 : 16;
DEVICE float query_factor(float scale) {
  return __uint_as_float(__float_as_uint(scale) & INFINITY_BITS) / SCORE_UNIT;
}
constexpr u32 PAIR_AT_LEAST_TWO = 0x4000 * BOTH;

// Returns the rest of the scale after `query_factor`, which is its mantissa times SCORE_UNIT.
DEVICE float remaining_scale(float scale) {
  return __uint_as_float((__float_as_uint(scale) & ~INFINITY_BITS) | __float_as_uint(SCORE_UNIT));
}

// A lane holds two rows, 8 apart, which it shares with three other lanes.
struct HalfSumAttention {
  uint4 held_queries[HELD_STEPS];
  uint4* shared_queries;  // this lane's chunks, at a stride of WARP
  bool large_scores = false;

  float peaks[2] = {-1e30f, -1e30f};  // maximum scores, base 2; finite, so a row without keys gives no NaN
  float sums[2] = {};                 // sums of the weights, where a key at the peak weighs one
  float units[2] = {};                // the weight that `values` count as one
  float values[WARP_VALUES / 8][4] = {};

  // `query` is the row that `chunk_row` names, and `room` has SHARED_STEPS * WARP elements for this warp.
  DEVICE HalfSumAttention(const half* query, float scale, uint4* room) : shared_queries(room + lane_index()) {
    const u32 factor = to_pair(query_factor(scale), query_factor(scale));
    uint4 chunks[QUERY_STEPS];
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; step++)
      chunks[step] = at<uint4>(query + first_warp_column() + step * MMA_SIZE + chunk_column());
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; step++) {
      const uint4 operand = exchange_chunks(scale_chunk(chunks[step], factor));
      if (step < HELD_STEPS) held_queries[step] = operand;
      else shared_queries[(step - HELD_STEPS) * WARP] = operand;
    }
  }

  DEVICE uint4 query(int step) const {
    return step < HELD_STEPS ? held_queries[step] : shared_queries[(step - HELD_STEPS) * WARP];
  }

  // Returns two `mma` operands, for the 16 keys from `first` on.
  static DEVICE uint4 key_operands(const KeyTile& keys, int first, int step) {
    const int lane = lane_index();
    return load_fragments(
        &keys[first + lane / 16 * 8 + lane % 8][first_warp_column() + step * MMA_SIZE + lane / 8 % 2 * 8]);
  }

  // Returns false if a partial sum was too large. Each half of a long head has its own sums, which keeps them
  // smaller.
  DEVICE bool score_in_float16(const KeyTile& keys, TileScores& scores) const {
    constexpr int PARTS = HEAD_SIZE > 64 ? CHAINS : 1, PART_STEPS = ceil_div(QUERY_STEPS, PARTS);
    u32 parts[PARTS][KEY_TILE / 8][2] = {}, seen = 0;
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; step++) {
      const uint4 q = query(step);
      auto& pairs = parts[step / PART_STEPS];
#pragma unroll
      for (int n = 0; n < KEY_TILE / 8; n += 2) {
        const uint4 k = key_operands(keys, n * 8, step);
        mma_half(pairs[n], q.x, q.y, q.z, q.w, k.x, k.y),
            mma_half(pairs[n + 1], q.x, q.y, q.z, q.w, k.z, k.w);
        seen = or_of_three(or_of_three(seen, pairs[n][0], pairs[n][1]), pairs[n + 1][0], pairs[n + 1][1]);
      }
    }
#pragma unroll
    for (int i = 0; i < KEY_TILE / 4; i++) {
      const u32 first = parts[0][i / 2][i % 2];
      const float2 pair = from_pair(PARTS == 1 ? first : pair_add(first, parts[PARTS - 1][i / 2][i % 2]));
      scores[i / 2][i % 2 * 2] = pair.x, scores[i / 2][i % 2 * 2 + 1] = pair.y;
    }
    return !__ballot_sync(ALL_LANES, seen & PAIR_AT_LEAST_TWO);
  }

  // Returns whether the scores are large. It is seldom needed, so it is a loop that takes few registers: each
  // turn shifts the scores of 16 more keys in from the end.
  DEVICE bool score_in_float32(const KeyTile& keys, TileScores& scores) const {
    constexpr int KEPT = KEY_TILE / 2 - 8;
#pragma unroll
    for (int i = 0; i < KEY_TILE / 2; i++) scores[i / 4][i % 4] = 0;
    float largest = 0;
#pragma unroll 1
    for (int first = 0; first < KEY_TILE; first += MMA_SIZE) {
      float sums[2][4] = {};
#pragma unroll
      for (int step = 0; step < QUERY_STEPS; step++) {
        const uint4 q = query(step), k = key_operands(keys, first, step);
        mma(sums[0], q.x, q.y, q.z, q.w, k.x, k.y), mma(sums[1], q.x, q.y, q.z, q.w, k.z, k.w);
      }
#pragma unroll
      for (int i = 0; i < KEPT; i++) scores[i / 4][i % 4] = scores[i / 4 + 2][i % 4];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        scores[(KEPT + i) / 4][i % 4] = sums[i / 4][i % 4];
        largest = fmaxf(largest, fabsf(sums[i / 4][i % 4]));
      }
    }
    return __ballot_sync(ALL_LANES, largest > 1.5f);
  }

  DEVICE void score(const KeyTile& keys, TileScores& scores) {
    if (large_scores || !score_in_float16(keys, scores)) large_scores = score_in_float32(keys, scores);
  }

  struct Weights {
    uint4 operands[KEY_TILE / MMA_SIZE];
    float decays[2];  // factors that convert the earlier `values` to this tile's units
  };

  // Turns the scores that `score` gave into softmax weights. Masked keys must have minus infinity.
  DEVICE Weights weigh(TileScores& scores, float scale) {
    constexpr float HEADROOM = 1.0625f;     // allows for the rounding of weights and partial sums
    constexpr float LEAST_UNIT = 0x1p-40f;  // keeps `values` within float32's range
    const float to_log_2 = remaining_scale(scale) * LOG2_E;
    Weights weights;
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const auto entry = [&](int i) -> float& { return scores[i / 2][which * 2 + i % 2]; };
      float best = entry(0), sum = 0;
#pragma unroll
      for (int i = 1; i < KEY_TILE / 4; i++) best = fmaxf(best, entry(i));
      const float peak = fmaxf(peaks[which], reduce_lanes<4>(best, Largest()) * to_log_2);
#pragma unroll
      for (int i = 0; i < KEY_TILE / 4; i++) sum += entry(i) = fast_exp2(entry(i) * to_log_2 - peak);
      sum = reduce_lanes<4>(sum, Sum());
      const float decay = fast_exp2(peaks[which] - peak), unit = fmaxf(sum * HEADROOM, LEAST_UNIT);
      const float per_unit = __fdividef(1.0f, unit);
#pragma unroll
      for (int i = 0; i < KEY_TILE / 4; i++) entry(i) *= per_unit;
      weights.decays[which] = decay * units[which] * per_unit;
      peaks[which] = peak, sums[which] = sums[which] * decay + sum, units[which] = unit;
    }
#pragma unroll
    for (int n = 0; n < KEY_TILE / 8; n += 2) weights.operands[n / 2] = to_operand(scores[n], scores[n + 1]);
    return weights;
  }

  DEVICE void add_values(const ValueTile& tile, const Weights& weights) {
    const int lane = lane_index();
    const u32 zero = gridDim.y - 1;
#pragma unroll
    for (int column = 0; column < WARP_VALUES; column += MMA_SIZE) {
      u32 means[2][2] = {};
      // These zeros depend on earlier columns' results. Without that, ptxas puts off all the additions until
      // it runs out of registers.
      if (PACING && column >= PACING) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* earlier = values[(column - PACING) / 8 + i / 2] + i % 2 * 2;
          means[i / 2][i % 2] = (__float_as_uint(earlier[0]) | __float_as_uint(earlier[1])) & zero;
        }
      }
#pragma unroll
      for (int key = 0; key < KEY_TILE; key += MMA_SIZE) {
        const uint4 w = weights.operands[key / MMA_SIZE];
        const uint4 v =
            load_fragments_transposed(&tile[key + lane % 16][first_warp_value() + column + lane / 16 * 8]);
        mma_half(means[0], w.x, w.y, w.z, w.w, v.x, v.y), mma_half(means[1], w.x, w.y, w.z, w.w, v.z, v.w);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float2 mean = from_pair(means[i / 2][i % 2]);
        float* own = values[column / 8 + i / 2] + i % 2 * 2;
        own[0] = own[0] * weights.decays[i % 2] + mean.x, own[1] = own[1] * weights.decays[i % 2] + mean.y;
      }
    }
  }

  // Returns the result for the row that `chunk_row` names, from `column + chunk_column()` on. It is zero if
  // the row saw no key. The whole warp must call it.
  DEVICE uint4 result(int column) const {
    const auto pair = [&](int i) {
      const float* own = values[column / 8 + i / 2] + i % 2 * 2;
      const float scale = sums[i % 2] == 0 ? 0 : __fdividef(units[i % 2], sums[i % 2]);
      return to_saturated_pair(own[0] * scale, own[1] * scale);
    };
    return exchange_chunks({pair(0), pair(1), pair(2), pair(3)});
  }

  // Returns the peak and the sum of the weights of the row that `chunk_row` names.
  DEVICE float2 peak_and_sum() const {
    return lane_index() % 2 ? float2{peaks[1], sums[1]} : float2{peaks[0], sums[0]};
  }
};
