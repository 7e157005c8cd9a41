// Summaries of a row of logits, from which one block finds its softmax and its likeliest tokens.
#pragma once
#include "sampler.cuh"
#include "select.cuh"

constexpr int SUMMARY_THREADS = 256;
constexpr int SEGMENT = 256, LANE_LOGITS = SEGMENT / WARP;

struct alignas(16) Segment {
  u64 peak;      // a `ranking`, whose score is infinite if a logit is NaN
  float weight;  // the sum of its tokens' weights, where the best one weighs 1
};

DEVICE int segment_token(int segment, int index) { return segment * SEGMENT + index * WARP + lane_index(); }

// Returns a logit that can be ranked, with inf for NaN and 0 for -0.
DEVICE float rankable(float logit) { return logit == logit ? logit + 0.0f : infinity(); }

DEVICE float weight_of(float logit, float best) {
  return logit == -infinity() ? 0 : fast_exp2((logit - best) * LOG2_E);
}

// The whole warp must call it, with each lane's share of the segment.
DEVICE Segment summarize(int segment, const float (&values)[LANE_LOGITS]) {
  float best = values[0], weight = 0;
  int index = 0;
#pragma unroll
  for (int i = 1; i < LANE_LOGITS; i++)
    if (values[i] > best) best = values[i], index = i;
  const u64 peak = warp_largest_key(ranking(best, segment_token(segment, index)));
#pragma unroll
  for (int i = 0; i < LANE_LOGITS; i++) weight += weight_of(values[i], ranked_score(peak));
  return {peak, reduce_lanes<WARP>(weight, Sum())};
}
