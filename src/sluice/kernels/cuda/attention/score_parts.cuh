// With a WIDE head, each of the VALUE_WARPS warps that share rows and keys multiplies only its own columns of
// them. The warps then add up their parts of the scores through shared memory.
#pragma once
#include "attention_work.cuh"

struct ScoreParts {
  using Scores = float[WARP_KEYS / 8][4];

  static constexpr int STRIDE = WARPS / VALUE_WARPS;  // the distance between warps that share rows and keys

  float4 parts[WARPS][WARP_KEYS / 8][WARP];

  // Barriers must separate this from `add_up`, on both sides.
  DEVICE void put(const Scores& scores) {
    const int warp = uniform(warp_index());
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n++)
      parts[warp][n][lane_index()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
  }

  // Turns this warp's part into the whole scores. The warps add in pairs, so all get the same bits.
  DEVICE void add_up(Scores& scores) {
    static_assert(!WIDE || VALUE_WARPS == 2 || VALUE_WARPS == 4, "see shapes.py");
    const int warp = uniform(warp_index());
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n++) {
      const auto add = [&](float4 v) {
        scores[n][0] += v.x, scores[n][1] += v.y, scores[n][2] += v.z, scores[n][3] += v.w;
      };
      const auto part = [&](int other) { return parts[warp ^ other * STRIDE][n][lane_index()]; };
      add(part(1));
      if (VALUE_WARPS == 4) {
        const float4 a = part(2), b = part(3);
        add({a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
      }
    }
  }
};
