// Sampling, as kernels/reference/sampling.py defines it. A task is one output.
//
// One vectorized pass finds the largest logit of every chunk, and later passes read only the chunks that
// reach their threshold. The vocabulary is never sorted: top-k is a selection, and top-p uses a histogram of
// probability mass, in which only the bin that holds the cutoff is sorted.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "ops/choosing.h"
#include "ops/spans.h"

namespace sluice {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kMaskBits = 32;

constexpr int kMassBins = 1024;

constexpr float kNoiseRange = 20;  // no two draws of the Gumbel noise differ by more than this
constexpr int kCoarseBits = 8;

// An upper bound on the noise for each value of its leading bits, which spares most tokens two logarithms.
const auto kNoiseBounds = [] {
  std::array<float, 1 << kCoarseBits> bounds{};
  for (uint32_t lead = 0; lead < bounds.size(); ++lead) {
    bounds[lead] = gumbel(((lead + 1) << (kNoiseBits - kCoarseBits)) - 1);
  }
  return bounds;
}();

void apply_mask(float* logits, int vocabulary, const uint32_t* mask) {
  for (int first = 0; first < vocabulary; first += kMaskBits) {
    const uint32_t allowed = mask[first / kMaskBits];
    const int count = std::min(kMaskBits, vocabulary - first);
    if (allowed == 0) {
      std::fill_n(logits + first, count, -kInfinity);
    } else if (allowed != UINT32_MAX) {
      for (int bit = 0; bit < count; ++bit) {
        const float choices[] = {-kInfinity, logits[first + bit]};  // a branch would be mispredicted
        logits[first + bit] = choices[allowed >> bit & 1];
      }
    }
  }
}

// The distribution over one row of logits. A token's score is `(logit - best logit) / temperature`.
class Distribution {
 public:
  Distribution(const Kernels& kernels, const float* logits, int vocabulary, float temperature, float* scratch)
      : kernels_(kernels),
        logits_(logits),
        vocabulary_(vocabulary),
        chunks_(ceil_divide(vocabulary, kChunkLogits)),
        temperature_(temperature),
        maxima_(scratch),
        kept_(scratch + chunks_) {
    const bool has_no_nan = kernels.chunk_maxima(logits, vocabulary, maxima_);
    best_chunk_ = static_cast<int>(std::max_element(maxima_, maxima_ + chunks_) - maxima_);
    best_ = maxima_[best_chunk_];
    usable_ = has_no_nan && std::isfinite(best_);
  }

  bool usable() const { return usable_; }

  int best_token() const {
    return static_cast<int>(std::find(logits_ + best_chunk_ * kChunkLogits, logits_ + vocabulary_, best_) -
                            logits_);
  }

  // Returns the k-th highest score. The k-th highest of the chunks' maxima is a lower bound on it.
  float top_k_floor(int k) {
    float bound = -kInfinity;
    if (k <= chunks_) {
      std::copy_n(maxima_, chunks_, kept_);
      bound = score(select_kept(k, chunks_));
    }
    const int count = keep_from(std::max(bound, kLeastScore));
    return count < k ? kLeastScore : select_kept(k, count);
  }

  // Returns the lowest score among the fewest best tokens that hold `share` of the mass from `floor` up.
  float top_p_floor(float share, float floor) {
    const int count = keep_from(floor);
    const auto bin_of = [](float value) { return static_cast<int>(value * ((kMassBins - 1) / kLeastScore)); };
    std::array<double, kMassBins> masses{};
    for (int first = 0; first < count; first += kChunkLogits) {
      float weights[kChunkLogits];
      const int size = std::min(kChunkLogits, count - first);
      kernels_.exponentials(kept_ + first, size, weights);
      for (int at = 0; at < size; ++at) masses[bin_of(kept_[first + at])] += weights[at];
    }
    double missing = 0;
    for (double mass : masses) missing += share * mass;
    int bin = 0;
    for (; bin < kMassBins - 1 && masses[bin] < missing; ++bin) missing -= masses[bin];

    float* end = std::remove_if(kept_, kept_ + count, [&](float value) { return bin_of(value) != bin; });
    std::sort(kept_, end, std::greater<>());
    for (const float* value = kept_; value != end; ++value) {
      floor = *value;
      if ((missing -= std::exp(double{floor})) <= 0) break;
    }
    return floor;
  }

  // Returns the token with the highest score plus noise, among those that score at least `floor`.
  int draw(uint64_t key, float floor) const {
    int winner = best_token();
    float highest = gumbel(noise_bits(key, winner));
    visit_from(std::max(floor, -kNoiseRange), [&](int token, float value, bool reaches) {
      const uint32_t bits = noise_bits(key, token);
      if (value + kNoiseBounds[bits >> (kNoiseBits - kCoarseBits)] < highest || !reaches) return;
      const float noisy = value + gumbel(bits);
      if (noisy > highest || (noisy == highest && token < winner)) {
        winner = token;
        highest = noisy;
      }
    });
    return winner;
  }

 private:
  float score(float logit) const { return (logit - best_) / temperature_; }

  // Calls `visit(token, score, score >= floor)` for every token of every chunk that reaches `floor`.
  template <class Visit>
  void visit_from(float floor, const Visit& visit) const {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (score(maxima_[chunk]) < floor) continue;
      const int first = chunk * kChunkLogits, size = std::min(kChunkLogits, vocabulary_ - first);
      float scores[kChunkLogits];
      for (int at = 0; at < size; ++at) scores[at] = score(logits_[first + at]);
      for (int at = 0; at < size; ++at) visit(first + at, scores[at], scores[at] >= floor);
    }
  }

  // Puts the scores that reach `floor` in `kept_`, and returns their count.
  int keep_from(float floor) {
    int count = 0;
    visit_from(floor, [&](int, float value, bool reaches) {
      kept_[count] = value;
      count += reaches;
    });
    return count;
  }

  float select_kept(int k, int count) {
    std::nth_element(kept_, kept_ + k - 1, kept_ + count, std::greater<>());
    return kept_[k - 1];
  }

  const Kernels& kernels_;
  const float* logits_;
  int vocabulary_, chunks_;
  float temperature_;
  float *maxima_, *kept_;
  int best_chunk_;
  float best_;
  bool usable_;
};

int pick(Distribution& distribution, int vocabulary, const SamplerSettings& settings, uint64_t key) {
  if (!distribution.usable()) return kNoToken;
  if (!(settings.temperature > 0)) return distribution.best_token();
  float floor = kLeastScore;
  if (settings.top_k >= 1 && settings.top_k < static_cast<float>(vocabulary)) {
    floor = distribution.top_k_floor(static_cast<int>(settings.top_k));
  }
  if (settings.top_p < 1) floor = distribution.top_p_floor(settings.top_p, floor);
  if (settings.min_p > 0) floor = std::max(floor, std::log(settings.min_p));
  return distribution.draw(key, floor);
}

// For a tree node, the few draft tokens on its path are penalized afresh, with their counts raised.
void penalize(const Sample& op, const Kernels& kernels, float* logits, const StepOutput& output) {
  const size_t first = static_cast<size_t>(output.slot) * op.vocabulary;
  const Penalties penalties = op.settings[output.slot].penalties;
  int32_t drafted[kMaxTreeTokens];
  float redone[kMaxTreeTokens];
  int count = 0;
  if (op.step.trees) {
    const int first_row = op.step.spans[op.step.rows[output.row].span].first_row;
    const StepRow* tree = op.step.rows + first_row;
    for (int node = output.row - first_row, parent; (parent = parent_of(tree, node)) >= 0; node = parent) {
      drafted[count++] = tree[node].token;
    }
  }
  for (int at = 0; at < count; ++at) {
    const int32_t token = drafted[at],
                  times = static_cast<int32_t>(std::count(drafted, drafted + count, token));
    const int32_t raised = op.counts[first + token] + 2 * times;
    redone[at] = logits[token];
    kernels.penalize(redone + at, 1, op.bias + first + token, &raised, penalties);
  }
  kernels.penalize(logits, op.vocabulary, op.bias + first, op.counts + first, penalties);
  for (int at = 0; at < count; ++at) logits[drafted[at]] = redone[at];
}

}  // namespace

Scratch Sample::scratch(int vocabulary) {
  return {0, sizeof(float) * (2 * vocabulary + ceil_divide(vocabulary, kChunkLogits))};
}

void Sample::operator()(Machine& machine) const {
  if (step.trees) check_trees(step);
  machine.pool.run(step.output_count, [&](int output, int thread) {
    const auto [row, slot] = step.outputs[output];
    if (slot == kPadding) return;
    const size_t stride = vocabulary;
    const SamplerSettings& own = settings[slot];
    const float* scores = logits + output * stride;
    float* adjusted = machine.thread_scratch<float>(thread);
    if (own.adjusted != 0 || masks) {
      std::copy_n(scores, vocabulary, adjusted);
      scores = adjusted;
    }
    if (own.adjusted != 0) penalize(*this, machine.kernels, adjusted, step.outputs[output]);
    if (masks) apply_mask(adjusted, vocabulary, masks + output * ceil_divide<size_t>(stride, kMaskBits));

    Distribution distribution(machine.kernels, scores, vocabulary, own.temperature, adjusted + vocabulary);
    const int token = pick(distribution, vocabulary, own, splitmix(seeds[slot], step.rows[row].position));
    out[output] = token;
    if (step.trees) return;
    last[slot] = token == kNoToken ? 0 : token;
    if (token != kNoToken && own.adjusted != 0) counts[slot * stride + token] += 2;
  });
}

}  // namespace sluice
