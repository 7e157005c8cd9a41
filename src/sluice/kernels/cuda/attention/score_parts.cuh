// With a WIDE head, each of the VALUE_WARPS warps that share rows and keys multiplies only its own columns of
// them. The warps then add up their parts of the scores through shared memory.
#pragma once
#include "attention_work.cuh"

struct ScoreParts {
  using Scores = float[WARP_KEYS / 8][4];

  float4 parts[VALUE_WARPS][WARPS / VALUE_WARPS][WARP_KEYS / 8][WARP];

  DEVICE float4& part(int of_value_warp, int n) {
    return parts[of_value_warp][warp_index() % (WARPS / VALUE_WARPS)][n][lane_index()];
  }

  // Barriers must separate this from `add_up`, on both sides.
  DEVICE void put(const Scores& scores) {
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n++)
      part(value_warp(), n) = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
  }

  // Turns this warp's part into the whole scores. The warps add in pairs, so all get the same bits.
  DEVICE void add_up(Scores& scores) {
    static_assert(!WIDE || VALUE_WARPS == 2 || VALUE_WARPS == 4, "see shapes.py");
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n++) {
      const auto add = [&](float4 v) {
        scores[n][0] += v.x, scores[n][1] += v.y, scores[n][2] += v.z, scores[n][3] += v.w;
      };
      add(part(value_warp() ^ 1, n));
      if (VALUE_WARPS == 4) {
        const float4 a = part(value_warp() ^ 2, n), b = part(value_warp() ^ 3, n);
        add({a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
      }
    }
  }
};
