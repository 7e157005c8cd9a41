// Sampling, as kernels/reference/sampling.py defines it.
//
// `adjust_logits` gives a warp one segment of a row. It applies bias, penalties and the mask, into a copy,
// and records the segment's peak. `draw_token` gives a block one row, finds its cutoffs (cutoffs.cuh), and
// draws among the tokens within them. The peaks tell it which segments can matter.
//
// A row is wide unless it is greedy or has a small top-k, since all its segments may matter. That is too much
// arithmetic for one block, so in between `survey_logits` spreads such a row over many. It fills the coarse
// histogram, and draws a winner in each segment as if there were no cutoff. A segment must be drawn again
// only if its winner is cut off, and would have beaten all the winners that are not.
//
// With TREES, penalties count a row's ancestors too, and accept.cu records the tokens.
#include "cutoffs.cuh"
#include "sampler.cuh"
#include "step.cuh"

constexpr int ADJUST_THREADS = 256;
constexpr int BLOCK_MASK_WORDS = ADJUST_THREADS / WARP * SEGMENT / 32;
constexpr int MAX_SMALL_TOP_K = 128;
constexpr int ROUGH_BITS = 18;  // low bits that the bound on a small top-k leaves undecided

struct Arguments {
  const float* logits;
  float* adjusted;              // the rows of `logits` that have a bias, a penalty or a mask
  float* peaks;                 // [outputs, segments]; infinite where a logit is NaN
  u64* winners;                 // [outputs, segments], each a `ranking`
  CoarseHistogram* histograms;  // [outputs]
  const StepRow* rows;
  const StepSpan* spans;
  const StepOutput* outputs;
  const Settings* settings;
  const u64* seeds;
  const float* bias;
  int* counts;
  int* last_tokens;
  const volatile u32* masks;
  int* out;
  int vocabulary;
};

DEVICE bool is_wide(const Settings& settings) {
  return settings.temperature > 0 && (settings.top_k == 0 || settings.top_k > MAX_SMALL_TOP_K);
}

DEVICE bool has_cutoff(const Settings& settings) { return settings.top_k > 0 || settings.top_p < 1; }

// Counts how often each of the lane's tokens occurs on the tree's path to `row`, leaving out the anchor.
DEVICE void count_drafted(const Arguments& args, int row, int segment, int (&times)[LANE_LOGITS]) {
  const int first_row = args.spans[args.rows[row].span].first_row;
  const u64 lineage = args.rows[row].lineage(row - first_row), drafted = lineage & (lineage - 1);
  for (int first = 0; first <= row - first_row; first += WARP) {
    const int index = first + lane_index();
    const u32 own = drafted >> index & 1 ? args.rows[first_row + index].token - segment * SEGMENT : SEGMENT;
    for (u32 here = __ballot_sync(ALL_LANES, own < SEGMENT); here; here &= here - 1) {
      const int offset = __shfl_sync(ALL_LANES, own, __ffs(here) - 1);
#pragma unroll
      for (int i = 0; i < LANE_LOGITS; i++) times[i] += offset == i * WARP + lane_index();
    }
  }
}

KERNEL(adjust_logits, ADJUST_THREADS, 1, Arguments) {
  const int output = blockIdx.y, slot = args.outputs[output].slot;
  const int segment = blockIdx.x * (ADJUST_THREADS / WARP) + warp_index(),
            segments = ceil_div(args.vocabulary, SEGMENT);
  begin_kernel();
  if (slot == PADDING) return;
  const Settings settings = args.settings[slot];
  // Masks lie in host memory, where each read crosses the bus. So the block fetches all its words at once.
  __shared__ u32 allowed[BLOCK_MASK_WORDS];
  if (args.masks) {
    const int word = blockIdx.x * BLOCK_MASK_WORDS + threadIdx.x, words = ceil_div(args.vocabulary, 32);
    if (threadIdx.x < BLOCK_MASK_WORDS && word < words)
      allowed[threadIdx.x] = args.masks[output * words + word];
    __syncthreads();
  }
  if (is_wide(settings))
    args.histograms[output].clear(blockIdx.x * ADJUST_THREADS + threadIdx.x, gridDim.x * ADJUST_THREADS);
  if (segment >= segments) return;
  const u64 of_row = u64(output) * args.vocabulary, of_slot = u64(slot) * args.vocabulary;
  float values[LANE_LOGITS], biases[LANE_LOGITS], peak = -infinity();
  int counts[LANE_LOGITS], drafted[LANE_LOGITS] = {};
#pragma unroll
  for (int i = 0; i < LANE_LOGITS; i++) {
    const int token = min(Row::token(segment, i), args.vocabulary - 1);
    values[i] = args.logits[of_row + token];
    if (settings.adjusted) biases[i] = args.bias[of_slot + token], counts[i] = args.counts[of_slot + token];
  }
  if (TREES && settings.adjusted) count_drafted(args, args.outputs[output].row, segment, drafted);
#pragma unroll
  for (int i = 0; i < LANE_LOGITS; i++) {
    const int token = Row::token(segment, i);
    if (token >= args.vocabulary) break;
    float logit = values[i];
    if (settings.adjusted) {
      const int count = counts[i] + GENERATED * drafted[i], generated = count / GENERATED;
      logit += biases[i];
      if (count > 0) logit = logit > 0 ? logit / settings.repetition : logit * settings.repetition;
      if (generated > 0) logit = logit - settings.presence - settings.frequency * generated;
    }
    if (args.masks && !(allowed[token / 32 % BLOCK_MASK_WORDS] >> token % 32 & 1)) logit = -infinity();
    if (settings.adjusted || args.masks) args.adjusted[of_row + token] = logit;
    peak = fmaxf(peak, logit == logit ? logit : infinity());
  }
  peak = reduce_lanes<WARP>(peak, Largest());
  if (lane_index() == 0) args.peaks[output * segments + segment] = peak;
}

// Returns an output's row after `adjust_logits`. The whole block must call it.
DEVICE Row adjusted_row(const Arguments& args, int output, const Settings& settings) {
  const int segments = ceil_div(args.vocabulary, SEGMENT);
  const float* logits = settings.adjusted || args.masks ? args.adjusted : args.logits;
  const float* peaks = args.peaks + output * segments;
  float best = -infinity();
  for (int i = threadIdx.x; i < segments; i += ROW_THREADS) best = fmaxf(best, peaks[i]);
  return {logits + u64(output) * args.vocabulary, peaks, args.vocabulary,
          reduce_block<ROW_THREADS>(best, Largest()), settings.temperature ? 1 / settings.temperature : 1};
}

DEVICE u64 noise_key(const Arguments& args, StepOutput output) {
  return splitmix(args.seeds[output.slot], args.rows[output.row].position);
}

DEVICE u64 noisy_ranking(u64 key, u32 distance, int token) {
  return ranking(gumbel_noise(key, token) - __uint_as_float(distance), token);
}

KERNEL(survey_logits, ROW_THREADS, 2, Arguments) {
  __shared__ CoarseHistogram histogram;
  const int output = blockIdx.y, slot = args.outputs[output].slot;
  const Settings settings = slot == PADDING ? Settings{} : args.settings[slot];
  begin_kernel();
  if (!is_wide(settings)) return;
  const u64 key = noise_key(args, args.outputs[output]);
  histogram.clear(threadIdx.x, ROW_THREADS);
  const Row row = adjusted_row(args, output, settings);
  if (fabsf(row.best) == infinity()) return;
  for (int segment = blockIdx.x * ROW_WARPS + warp_index(); segment < row.segments();
       segment += gridDim.x * ROW_WARPS) {
    float values[LANE_LOGITS];
    row.load(segment, values);
    u64 winner = 0;
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) {
      const u32 distance = row.distance(values[i]);
      if (distance > FARTHEST) continue;
      winner = max(winner, noisy_ranking(key, distance, Row::token(segment, i)));
      if (has_cutoff(settings)) histogram.add(coarse_bin(distance), distance);
    }
    winner = reduce_lanes<WARP>(winner, Largest());
    if (lane_index() == 0) args.winners[output * row.segments() + segment] = winner;
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < COARSE_BINS; bin += ROW_THREADS) {
    if (!histogram.counts[bin]) continue;
    atomicAdd(args.histograms[output].counts + bin, histogram.counts[bin]);
    atomicAdd(args.histograms[output].masses + bin, histogram.masses[bin]);
  }
}

// Returns a bound on a small top-k's cutoff: at least k tokens are as near as the k-th nearest peak.
DEVICE u32 top_k_bound(const Row& row, int k) {
  u32 nearest = INFINITY_BITS, bound = 0x7fffffff;
  for (int i = threadIdx.x; i < row.segments(); i += ROW_THREADS)
    nearest = min(nearest, row.distance(row.peaks[i]));
#pragma unroll 1
  for (u32 bit = 1u << 30; bit >> ROUGH_BITS; bit /= 2)
    if (__syncthreads_count(nearest <= (bound ^ bit)) >= k) bound ^= bit;
  return min(bound, FARTHEST);
}

// Returns the farthest distance that top-k and then top-p keep. Only a wide row has a `coarse` histogram.
DEVICE u32 cutoff(const Row& row, const Settings& settings, const CoarseHistogram* coarse) {
  __shared__ Narrower::Shared shared;
  Narrower narrower{row, shared};
  const Band all = {0, coarse ? FARTHEST : top_k_bound(row, settings.top_k), {}, {COUNTLESS}};
  Tally goal = {settings.top_k > 0 ? u32(settings.top_k) : COUNTLESS, ~0ull};
  for (bool last = settings.top_p >= 1;; last = true) {
    const Band first = coarse ? band_of_goal(*coarse, COARSE_START, COARSE_SHIFT, all, goal) : all;
    const Band band = narrower.narrow(first, goal);
    if (last) return band.high;
    goal = {COUNTLESS, max(u64(1), u64(double(band.nearer.mass + band.own.mass) * settings.top_p))};
  }
}

KERNEL(draw_token, ROW_THREADS, 1, Arguments) {
  const int output = blockIdx.x, slot = args.outputs[output].slot;
  begin_kernel();
  if (slot == PADDING) return;
  const Settings settings = args.settings[slot];
  const u64 key = noise_key(args, args.outputs[output]);
  const Row row = adjusted_row(args, output, settings);
  if (fabsf(row.best) == infinity()) {
    if (threadIdx.x == 0) args.out[output] = NO_TOKEN;
    if (threadIdx.x == 0 && !TREES) args.last_tokens[slot] = 0;
    return;
  }

  const bool greedy = settings.temperature == 0, wide = is_wide(settings);
  u32 limit = greedy ? 0 : FARTHEST;
  if (!greedy && has_cutoff(settings))
    limit = cutoff(row, settings, wide ? args.histograms + output : nullptr);
  if (settings.min_p > 0) limit = min(limit, __float_as_uint(fabsf(logf(settings.min_p))));

  const u64* winners = args.winners + output * row.segments();
  u64 kept = 0;
  if (wide) {
    for (int i = threadIdx.x; i < row.segments(); i += ROW_THREADS)
      if (winners[i] && row.distance(row.logits[ranked_token(winners[i])]) <= limit)
        kept = max(kept, winners[i]);
    kept = reduce_block<ROW_THREADS>(kept, Largest());
  }
  u64 winner = kept;
  row.each<1>(
      0, limit, [&](int segment) { return !wide || winners[segment] > kept; },
      [&](u32 distance, int token) {
        winner = max(winner, greedy ? ranking(0, token) : noisy_ranking(key, distance, token));
      });
  const int token = ranked_token(reduce_block<ROW_THREADS>(winner, Largest()));
  if (threadIdx.x > 0) return;
  args.out[output] = token;
  if (TREES) return;
  args.last_tokens[slot] = token;
  if (settings.adjusted) args.counts[u64(slot) * args.vocabulary + token] += GENERATED;
}
