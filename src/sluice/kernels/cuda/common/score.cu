// Log-probabilities, as kernels/scores.py lays them out.
//
// `summarize_rows` gives a warp one segment of a row. `score_tokens` gives a block one row. The likeliest
// tokens lie in the segments with the best peaks, so it chooses those, gives each to a warp, and chooses
// again. A thread looks at up to THREAD_SEGMENTS summaries.
#include "segments.cuh"

constexpr int SCORE_WARPS = 32, SCORE_THREADS = SCORE_WARPS * WARP;
static_assert(MAX_TOP <= SCORE_WARPS, "a warp takes one segment");

struct Score {
  float logprob, top_logprobs[MAX_TOP];
  int top_ids[MAX_TOP];
};

struct Arguments {
  const float* logits;
  Segment* segments;
  const int* tokens;
  Score* out;
  int vocabulary;

  DEVICE int segment_count() const { return ceil_div(vocabulary, SEGMENT); }

  DEVICE float logit(int row, int token) const {
    return token < vocabulary ? rankable(logits[u64(row) * vocabulary + token]) : -infinity();
  }
};

KERNEL(summarize_rows, SUMMARY_THREADS, 1, Arguments) {
  const int row = blockIdx.y, segment = blockIdx.x * (SUMMARY_THREADS / WARP) + warp_index();
  begin_kernel();
  if (segment >= args.segment_count()) return;
  float values[LANE_LOGITS];
#pragma unroll
  for (int i = 0; i < LANE_LOGITS; i++) values[i] = args.logit(row, segment_token(segment, i));
  const Segment summary = summarize(segment, values);
  if (lane_index() == 0) args.segments[row * args.segment_count() + segment] = summary;
}

KERNEL(score_tokens, SCORE_THREADS, 1, Arguments) {
  __shared__ SelectionAmong<SCORE_WARPS> best_segments, best_tokens;
  const int row = blockIdx.x;
  begin_kernel();
  const float scored = args.logit(row, max(args.tokens[row], 0));
  u64 peaks[THREAD_SEGMENTS], keys[LANE_LOGITS] = {};
  float weights[THREAD_SEGMENTS], total = 0;
#pragma unroll
  for (int i = 0; i < THREAD_SEGMENTS; i++) {
    const int index = (i * WARP + lane_index()) * SCORE_WARPS + warp_index(), count = args.segment_count();
    const Segment summary = index < count ? args.segments[row * count + index] : Segment{NO_KEY, 0};
    peaks[i] = summary.peak, weights[i] = summary.weight;
  }
  best_segments.choose(peaks, MAX_TOP);
  const float best = ranked_score(best_segments.chosen[0]);
  if (const u64 peak = best_segments.chosen[warp_index()]; peak != NO_KEY) {
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) {
      const int token = segment_token(ranked_token(peak) / SEGMENT, i);
      if (token < args.vocabulary) keys[i] = ranking(args.logit(row, token), token);
    }
  }
#pragma unroll
  for (int i = 0; i < THREAD_SEGMENTS; i++)
    if (peaks[i] != NO_KEY) total += weights[i] * weight_of(ranked_score(peaks[i]), best);
  const float log_total = logf(reduce_block<SCORE_THREADS>(total, Sum()));
  best_tokens.choose(keys, MAX_TOP);
  if (threadIdx.x >= MAX_TOP) return;
  Score& out = args.out[row];
  out.top_ids[threadIdx.x] = ranked_token(best_tokens.chosen[threadIdx.x]);
  out.top_logprobs[threadIdx.x] = ranked_score(best_tokens.chosen[threadIdx.x]) - best - log_total;
  if (threadIdx.x == 0) out.logprob = scored - best - log_total;
}
