// Turns a draft's logits into candidates.
//
// `summarize_logits` gives a warp one segment of a row, and records its best token (its peak) and its
// softmax weight. `rank_tokens` gives a block one row. The best tokens lie in the segments with the best
// peaks, so it chooses those, gives each to a warp, and chooses again. A thread looks at up to
// THREAD_SEGMENTS peaks.
//
// `pair_candidates` gives a block one parent at one depth, and a warp one of the candidates after it.
#include "drafts.cuh"
#include "segments.cuh"

static_assert(MAX_CANDIDATES <= SELECT_WARPS, "a warp takes one segment, or one candidate");

struct RankArguments {
  Roots roots;
  Candidates out;
  const float* logits;
  Segment* segments;
  const Settings* settings;
  const u64* seeds;
  int vocabulary, root_rows, first_depth;
  float cap;

  DEVICE int segment_count() const { return ceil_div(vocabulary, SEGMENT); }

  // Loads the lane's share of a segment, with -inf beyond the vocabulary, inf for NaN, and 0 for -0.
  DEVICE void load(int row, int segment, float (&values)[LANE_LOGITS]) const {
    const float* own = logits + u64(row) * vocabulary + segment_token(segment, 0);
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++)
      values[i] = segment_token(segment, i) < vocabulary ? own[i * WARP] : -infinity();
    if (cap) {
#pragma unroll
      for (int i = 0; i < LANE_LOGITS; i++)
        if (segment_token(segment, i) < vocabulary) values[i] = cap * tanhf(values[i] / cap);
    }
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) values[i] = rankable(values[i]);
  }
};

KERNEL(summarize_logits, SUMMARY_THREADS, 1, RankArguments) {
  const int row = blockIdx.y, segment = blockIdx.x * (SUMMARY_THREADS / WARP) + warp_index();
  const int slot = args.roots.slot(row / args.root_rows);
  begin_kernel();
  if (slot == PADDING || segment >= args.segment_count()) return;
  float values[LANE_LOGITS];
  args.load(row, segment, values);
  const Segment summary = summarize(segment, values);
  if (lane_index() == 0) args.segments[row * args.segment_count() + segment] = summary;
}

// Returns log-probabilities in the proportions of the lanes' `score`, with the total probability of their
// `like`. The whole warp must call it, with -inf in the lanes that are left over.
DEVICE float shared_out(float score, float like) {
  const float best = reduce_lanes<MAX_CANDIDATES>(score, Largest());
  const float best_like = reduce_lanes<MAX_CANDIDATES>(like, Largest());
  const float total = reduce_lanes<MAX_CANDIDATES>(expf(score - best), Sum());
  const float total_like = reduce_lanes<MAX_CANDIDATES>(weight_of(like, best_like), Sum());
  return score - best + logf(total_like / total) + best_like;
}

// Returns the rank of a lane's score, with the best first and the lower lane first in a tie.
DEVICE int place_among_lanes(float score) {
  const u64 own = ranking(score, lane_index());
  int place = 0;
#pragma unroll
  for (int lane = 0; lane < MAX_CANDIDATES; lane++) place += __shfl_sync(ALL_LANES, own, lane) > own;
  return place;
}

KERNEL(rank_tokens, SELECT_THREADS, 1, RankArguments) {
  __shared__ Selection best_segments, best_tokens;
  __shared__ float weight_of_warp[SELECT_WARPS];
  const int row = blockIdx.x, root = row / args.root_rows, depth = args.first_depth + row % args.root_rows;
  const int slot = args.roots.slot(root), count = args.out.count, lane = lane_index();
  int* tokens = args.out.tokens_at(root, depth);
  float* scores = args.out.scores_at(root, depth);
  const auto give_up = [&] {
    if (int(threadIdx.x) < count) tokens[threadIdx.x] = threadIdx.x, scores[threadIdx.x] = -infinity();
  };
  begin_kernel();
  if (const int other = count + threadIdx.x; other < args.out.parents * count) scores[other] = -infinity();
  if (slot == PADDING) return give_up();
  const float temperature = args.settings[slot].temperature;
  const u64 seed = args.seeds[slot];
  const int length = args.roots.sequences.lengths[slot];

  // Frequent tokens have low ids, so neighbouring segments go to different warps.
  u64 peaks[THREAD_SEGMENTS];
  float weights[THREAD_SEGMENTS];
#pragma unroll
  for (int i = 0; i < THREAD_SEGMENTS; i++) {
    const int index = (i * WARP + lane) * SELECT_WARPS + warp_index(), segments = args.segment_count();
    const Segment segment = index < segments ? args.segments[row * segments + index] : Segment{NO_KEY, 0};
    peaks[i] = segment.peak, weights[i] = segment.weight;
  }
  best_segments.choose(peaks, count);
  const float best = ranked_score(best_segments.chosen[0]);
  if (fabsf(best) == infinity()) return give_up();

  float values[LANE_LOGITS], weight = 0;
  u64 keys[LANE_LOGITS] = {};
  if (const u64 peak = best_segments.chosen[warp_index()]; peak != NO_KEY) {
    const int segment = ranked_token(peak) / SEGMENT;
    args.load(row, segment, values);
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++)
      if (segment_token(segment, i) < args.vocabulary)
        keys[i] = ranking(values[i], segment_token(segment, i));
  }
#pragma unroll
  for (int i = 0; i < THREAD_SEGMENTS; i++)
    if (peaks[i] != NO_KEY) weight += weights[i] * weight_of(ranked_score(peaks[i]), best);
  weight = reduce_lanes<WARP>(weight, Sum());
  if (lane == 0) weight_of_warp[warp_index()] = weight;
  best_tokens.choose(keys, count);
  if (warp_index() > 0) return;

  const u64 own = best_tokens.chosen[lane % SELECT_WARPS];
  const float below_best = lane < count ? ranked_score(own) - best : -infinity();
  float score = below_best - logf(reduce_lanes<SELECT_WARPS>(weight_of_warp[lane % SELECT_WARPS], Sum()));
  int place = lane;
  if (temperature) {
    const float noise = gumbel_noise(splitmix(seed, length + depth), ranked_token(own));
    score = shared_out(below_best / temperature + noise, score);
    place = place_among_lanes(score);
  }
  if (lane < count) tokens[place] = ranked_token(own), scores[place] = score;
}

struct PairArguments {
  Roots roots;
  Candidates candidates;
  const float *hidden, *anchors, *before, *after;
  const Settings* settings;
  float* out;
  int columns;
};

KERNEL(pair_candidates, SELECT_THREADS, 1, PairArguments) {
  __shared__ float fits[MAX_CANDIDATES];
  const int parent = blockIdx.x, depth = blockIdx.y, root = blockIdx.z, lane = lane_index();
  const int slot = args.roots.slot(root), count = args.candidates.count, depths = args.candidates.depths;
  const u64 place = root * depths + depth, columns = args.columns;
  begin_kernel();
  if (slot == PADDING) return;
  const float temperature = args.settings[slot].temperature;
  const float* scores = args.candidates.scores_at(root, depth) + parent % args.candidates.parents * count;
  const float score = lane < count ? scores[lane] : -infinity();
  if (warp_index() < count) {
    const float* before = depth ? args.before + ((place - 1) * count + parent) * columns
                                : args.anchors + root * (depths + 1) * columns;
    const float* after = args.after + (place * count + warp_index()) * columns;
    float fit = 0;
    for (int column = lane * CHUNK; column < args.columns; column += WARP * CHUNK) {
      const Chunk hidden = Chunk::load(args.hidden + place * columns + column);
      const Chunk both = Chunk::load(before + column).times(Chunk::load(after + column));
#pragma unroll
      for (int i = 0; i < CHUNK; i++) fit += hidden[i] * both[i];
    }
    fit = reduce_lanes<WARP>(fit, Sum());
    if (lane == 0) fits[warp_index()] = fit;
  }
  __syncthreads();
  if (warp_index() > 0) return;
  const float fit = lane < count ? fits[lane] / (temperature ? temperature : 1) : 0;
  const float paired = shared_out(score + fit, score);
  if (lane < count) args.out[(place * count + parent) * count + lane] = paired;
}
