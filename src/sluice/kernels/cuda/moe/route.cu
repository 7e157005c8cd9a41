// Picks each token's experts from the router's logits, by the rule of `ExpertShape` in kernels/shapes.py.
//
// A warp takes one token, and lane l holds experts l, l + 32 and so on. With EXPERT_NORM the first blocks
// each norm one token for the experts instead, which saves a launch.
#include "half_norm.cuh"
#include "step.cuh"

constexpr int THREADS = 128;
constexpr int LANE_EXPERTS = (EXPERTS + WARP - 1) / WARP;
constexpr int GROUP_EXPERTS = EXPERTS / GROUPS;
constexpr float SUM_EPSILON = 1e-20f;
constexpr int HELD_CHUNKS = 3;  // With these, a row of up to 3,072 columns is normed in one pass.
constexpr u32 SIGN = 0x80000000;
constexpr u32 EXCLUDED = 0;

struct Arguments {
  HalfNorm expert_norm;
  const float* logits;  // the experts', then the shared expert's gate if `gated`
  const float *bias, *expert_scales;
  const StepRow* rows;
  int* choices;
  float* weights;
  int row_count, logit_stride, used, used_groups, gated, normalize;
  float scale;
};

DEVICE int expert_at(int index) { return index * WARP + lane_index(); }

// Returns a key that orders as the float does, and lies above EXCLUDED even for NaN.
DEVICE u32 to_key(float value) {
  const u32 bits = __float_as_uint(value);
  return max(bits & SIGN ? ~bits : bits | SIGN, EXCLUDED + 1);
}

DEVICE float from_key(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

struct Candidates {
  u32 keys[LANE_EXPERTS];

  // Removes the best expert, the lowest-numbered in a tie. Returns its number, and sets `best` to its key.
  DEVICE int take_best(u32& best) {
    u32 own = keys[0];
    int expert = expert_at(0);
#pragma unroll
    for (int i = 1; i < LANE_EXPERTS; i++)
      if (keys[i] > own) own = keys[i], expert = expert_at(i);
    best = warp_largest(own);
    expert = ~warp_largest(own == best ? ~u32(expert) : 0);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++)
      if (expert_at(i) == expert) keys[i] = EXCLUDED;
    return expert;
  }

  DEVICE void keep_best_groups(int count) {
    u32 group_keys[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      Candidates members;
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; i++)
        members.keys[i] = expert_at(i) / GROUP_EXPERTS == group ? keys[i] : EXCLUDED;
      u32 first, second;
      members.take_best(first), members.take_best(second);
      group_keys[group] = to_key(from_key(first) + from_key(second));
    }
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      int ahead = 0;
#pragma unroll
      for (int other = 0; other < GROUPS; other++)
        ahead +=
            other < group ? group_keys[other] >= group_keys[group] : group_keys[other] > group_keys[group];
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; i++)
        if (ahead >= count && expert_at(i) / GROUP_EXPERTS == group) keys[i] = EXCLUDED;
    }
  }
};

DEVICE void score(const float* logits, float (&scores)[LANE_EXPERTS]) {
  float peak = -infinity(), sum = 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) {
    scores[i] = expert_at(i) < EXPERTS ? logits[expert_at(i)] : -infinity();
    peak = fmaxf(peak, scores[i]);
  }
  if (!WEIGHTED) return;
  if (SIGMOID) {
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) scores[i] = sigmoid(scores[i]);
    return;
  }
  peak = from_key(warp_largest(to_key(peak)));
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) sum += scores[i] = fast_exp2((scores[i] - peak) * LOG2_E);
  const float share = __fdividef(1.0f, reduce_lanes<WARP>(sum, Sum()));
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) scores[i] *= share;
}

KERNEL(choose_experts, THREADS, 1, Arguments) {
  __shared__ float scores_of_warp[THREADS / WARP][LANE_EXPERTS * WARP];
  const int block = int(blockIdx.x) - (EXPERT_NORM ? args.row_count : 0);
  if (EXPERT_NORM && block < 0) return norm_row<THREADS, HELD_CHUNKS>(args.expert_norm, blockIdx.x);
  const int row = block * (THREADS / WARP) + warp_index(), lane = lane_index();
  const bool padding = row < args.row_count && args.rows[row].span == PADDING;
  float biases[LANE_EXPERTS], scores[LANE_EXPERTS];
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++)
    biases[i] = args.bias && expert_at(i) < EXPERTS ? args.bias[expert_at(i)] : 0;
  if (args.expert_scales && lane * WARP < EXPERTS) prefetch_line(args.expert_scales + lane * WARP);
  begin_kernel();
  if (row >= args.row_count) return;

  const float* logits = args.logits + u64(row) * args.logit_stride;
  const float gate = args.gated ? logits[EXPERTS] : infinity();
  score(logits, scores);
  Candidates candidates;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) {
    scores_of_warp[warp_index()][expert_at(i)] = scores[i];
    candidates.keys[i] = expert_at(i) < EXPERTS ? to_key(scores[i] + biases[i]) : EXCLUDED;
  }
  __syncwarp();
  if (GROUPS > 1) candidates.keep_best_groups(args.used_groups);

  // Lane r keeps the choice of rank r.
  int choice = 0;
  float sum = SUM_EPSILON;
  for (int rank = 0; rank < args.used; rank++) {
    u32 key;
    const int expert = candidates.take_best(key);
    sum += scores_of_warp[warp_index()][expert];
    if (lane == rank) choice = expert;
  }
  float weight = WEIGHTED ? scores_of_warp[warp_index()][choice] * args.scale / (args.normalize ? sum : 1.0f)
                          : args.scale;
  if (args.expert_scales) weight *= args.expert_scales[choice];
  if (lane < args.used) args.choices[row * args.used + lane] = padding ? PADDING : choice;
  if (lane <= args.used)
    args.weights[row * (args.used + 1) + lane] = lane < args.used ? weight : sigmoid(gate);
}
