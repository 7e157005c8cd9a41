// MoE routing: a matmul for the logits, and then each row's input to its experts and its choice of them.
// A task is a few rows.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/choosing.h"
#include "ops/ops.h"

namespace sluice {
namespace {

constexpr float kSumEpsilon = 1e-20f;
constexpr float kClosed = -std::numeric_limits<float>::infinity();
constexpr float kWorst = std::numeric_limits<float>::lowest();  // the lowest eligible rank; a NaN gets it too

struct ThreadScratch {
  float ranks[kMaxExperts];
  float group_ranks[kMaxExperts];
  int32_t open_groups[kMaxExperts];
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float as_rank(float x) { return x > kWorst ? x : kWorst; }

// Turns the router's logits into scores in place, with a sigmoid or a softmax.
void score(const ExpertShape& shape, const Kernels& kernels, float* values) {
  float* end = values + shape.count;
  if (shape.sigmoid) return kernels.sigmoids(values, shape.count, values);
  const float best = *std::max_element(values, end);
  for (float* value = values; value < end; ++value) *value -= best;
  kernels.exponentials(values, shape.count, values);
  const float sum = std::accumulate(values, end, 0.f);
  for (float* value = values; value < end; ++value) *value /= sum;
}

void close_groups(const ExpertShape& shape, ThreadScratch& own) {
  const int size = shape.count / shape.groups;
  for (int group = 0; group < shape.groups; ++group) {
    const float* ranks = own.ranks + group * size;
    int32_t best[2];
    find_best(ranks, size, 2, best);
    own.group_ranks[group] = as_rank(ranks[best[0]] + ranks[best[1]]);
  }
  int32_t *open = own.open_groups, *end = open + shape.used_groups;
  find_best(own.group_ranks, shape.groups, shape.used_groups, open);
  for (int group = 0; group < shape.groups; ++group) {
    if (std::find(open, end, group) == end) std::fill_n(own.ranks + group * size, size, kClosed);
  }
}

void weigh(const ExpertShape& shape, const float* scores, const int32_t* choices, float* weights) {
  if (!shape.weighted) return std::fill(weights, weights + shape.used, shape.scale);
  float sum = 0;
  for (int rank = 0; rank < shape.used; ++rank) sum += weights[rank] = scores[choices[rank]];
  const float divisor = shape.normalize ? sum + kSumEpsilon : 1;
  for (int rank = 0; rank < shape.used; ++rank) weights[rank] = weights[rank] / divisor * shape.scale;
}

void choose(const Route& op, const Kernels& kernels, size_t row, float* scores, bool gated,
            ThreadScratch& own) {
  const ExpertShape& shape = op.shape;
  int32_t* choices = op.routes.choices + row * shape.used;
  float* weights = op.routes.weights + row * (shape.used + 1);
  if (shape.weighted) score(shape, kernels, scores);
  for (int expert = 0; expert < shape.count; ++expert) {
    own.ranks[expert] = as_rank(scores[expert] + (op.bias ? op.bias[expert] : 0));
  }
  if (shape.used_groups < shape.groups) close_groups(shape, own);
  find_best(own.ranks, shape.count, shape.used, choices);

  weigh(shape, scores, choices, weights);
  for (int rank = 0; op.expert_scales && rank < shape.used; ++rank)
    weights[rank] *= op.expert_scales[choices[rank]];
  weights[shape.used] = gated ? sigmoid(scores[shape.count]) : 1;
  if (op.step.rows[row].span == kPadding) std::fill_n(choices, shape.used, kPadding);
}

}  // namespace

Scratch Route::scratch(int rows, int hidden_size, const ExpertShape& shape) {
  const Scratch matmul = Matmul::scratch(rows, hidden_size);
  return {matmul.shared + sizeof(float) * rows * (shape.count + 1),
          std::max(matmul.per_thread, sizeof(ThreadScratch))};
}

void Route::operator()(Machine& machine) const {
  const int rows = step.row_count, columns = logits.matrices[0].columns, width = logits.width();
  float* scores = machine.shared_scratch<float>(Matmul::scratch(rows, columns).shared);
  logits.into(machine, scores);
  for_each_row(machine.pool, rows, [&](size_t row, int thread) {
    machine.kernels.normalize(logits.x + row * columns, columns, expert_norm, routes.inputs + row * columns);
    choose(*this, machine.kernels, row, scores + row * width, width > shape.count,
           *machine.thread_scratch<ThreadScratch>(thread));
  });
}

}  // namespace sluice
