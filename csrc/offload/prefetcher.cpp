#include "offload/prefetcher.h"

#include "offload/feed.h"

namespace sluice {
namespace {

constexpr double kLeastChance = 0.5;
constexpr double kLearningRate = 1.0 / 64;
constexpr double kWasteShare = 0.1;  // wrong guesses may waste this share of the bytes that had to be read

}  // namespace

int Prefetcher::look_ahead(const OffloadedLayer& layer, const Demand& expected, double drive_speed) {
  ExpertCache& cache = *layer.cache;
  const double bytes = static_cast<double>(cache.expert_bytes());
  double idle_bytes = idle_seconds_ * drive_speed;
  int fetched = 0;
  guesses_.clear();
  chances_.resize(layer.used, kLeastChance);
  for (const int expert : expected.experts) {
    const int number = layer.first + expert;
    if (cache.tier(number) != kDisk) continue;
    const double chance = chances_[expected.rank[expert]];
    const bool pays = chance > kLeastChance && idle_bytes > (1 - chance) * bytes && allowance_ >= bytes;
    const bool fetch = pays && fetched < read_window(layer) &&
                       cache.hold_in_ram(number, expected.frequency_after(expert, cache.frequency(number)));
    guesses_.push_back({expert, expected.rank[expert], fetch});
    if (fetch) ++fetched, idle_bytes -= bytes, allowance_ -= bytes;
  }
  for (const Guess& guess : guesses_) {
    if (guess.fetched) cache.release_from_ram(layer.first + guess.expert);
  }
  layer_ = &layer;
  guessed_at_ = Clock::now();
  return fetched;
}

const std::vector<Prefetcher::Guess>& Prefetcher::guesses_for(const OffloadedLayer& layer) {
  if (layer_ != &layer) forget();
  return guesses_;
}

void Prefetcher::judge(const Demand& demand, size_t missed_bytes) {
  if (layer_ == nullptr) return;
  const double bytes = static_cast<double>(layer_->cache->expert_bytes());
  idle_seconds_ = std::chrono::duration<double>(Clock::now() - guessed_at_).count();
  for (const Guess& guess : guesses_) {
    const bool right = demand.tokens[guess.expert] > 0;
    chances_[guess.rank] += (right - chances_[guess.rank]) * kLearningRate;
    if (right && guess.fetched) allowance_ += bytes;
  }
  allowance_ = std::min(allowance_ + kWasteShare * missed_bytes, read_window(*layer_) * bytes);
  forget();
}

}  // namespace sluice
