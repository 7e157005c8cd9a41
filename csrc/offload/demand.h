// An offloaded MoE layer, and the experts that one step needs from it.
#pragma once

#include <cmath>
#include <stdexcept>

#include "offload/cache.h"

namespace sluice {

constexpr float kHalfLifeTokens = 16;      // tokens after which a choice counts half in the frequency
constexpr float kLeastFrequency = 1e-30f;  // lower values would soon be subnormal, and slow

struct OffloadedLayer {
  ExpertCache* cache;
  int first, count;  // the range of the cache's expert numbers that belongs to this layer
  int used;          // experts per token
};

// A router's choices for one step, counted per expert. Experts are numbered within the layer.
class Demand {
 public:
  Demand(const OffloadedLayer& layer, const int32_t* choices, int rows)
      : tokens(layer.count), rank(layer.count) {
    for (int place = 0; place < layer.used; ++place) {
      for (int row = 0; row < rows; ++row) {
        const int32_t expert = choices[row * layer.used + place];
        if (expert == kPadding) continue;
        if (expert < 0 || expert >= layer.count) {
          throw std::out_of_range("expert " + std::to_string(expert) + " is not in its layer");
        }
        rows_ += place == 0;
        if (tokens[expert]++ > 0) continue;
        experts.push_back(expert);
        rank[expert] = place;
      }
    }
    const float token_fade = std::exp2(-1 / kHalfLifeTokens);
    fade_ = std::pow(token_fade, static_cast<float>(rows_));
    mean_fade_ = rows_ ? (1 - fade_) / (1 - token_fade) / rows_ : 0;
  }

  // Returns an expert's decayed frequency after this step.
  float frequency_after(int expert, float frequency) const {
    return std::max(kLeastFrequency, frequency * fade_ + tokens[expert] * mean_fade_);
  }

  std::vector<int> experts;  // the chosen experts, ordered by the best rank that any token gave them
  std::vector<int> tokens, rank;

 private:
  int rows_ = 0;
  float fade_, mean_fade_;
};

}  // namespace sluice
