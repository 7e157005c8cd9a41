#include "offload/store.h"

#include <ratio>
#include <utility>

namespace sluice {

Store::Store(size_t bytes, Slots ring) : pages_(bytes), chunks(drive, pages_.data(), ring) {}

void Store::add_cache(const SlotParts& parts, int experts, Slots ram, Slots vram) {
  caches_.emplace_back(drive, memory(), parts, experts, ram, vram);
}

ExpertCache& Store::add_layer(int cache, int count, int used) {
  ExpertCache& own = caches_.at(cache);
  layers_.push_back({&own, own.added(), count, used});
  first_experts_.push_back(experts_.size());
  for (int expert = 0; expert < count; ++expert) {
    experts_.emplace_back(&own, own.added() + expert);
    choices_.emplace_back(0);
  }
  return own;
}

Census Store::census(int number) {
  const OffloadedLayer& layer = layers_[number];
  Census census{std::vector<Tier>(layer.count), {}};
  for (int expert = 0; expert < layer.count; ++expert)
    census.tiers[expert] = layer.cache->tier(layer.first + expert);
  for (const Prefetcher::Guess& guess : prefetcher_.guesses_for(layer)) {
    if (!guess.fetched) continue;
    census.tiers[guess.expert] = kDisk;
    census.prefetched.push_back(guess.expert);
  }
  return census;
}

void Store::visit(int number, const Census& census, const Demand& demand) {
  const OffloadedLayer& layer = layers_[number];
  ExpertCache& cache = *layer.cache;
  if (!census.prefetched.empty()) {
    const Reader::Totals now = drive.totals();
    traffic.early_bytes += std::max<uint64_t>(now.bytes - read_when_guessing_.bytes,
                                              census.prefetched.size() * cache.stored_bytes(layer.first));
    traffic.early_nanoseconds +=
        static_cast<uint64_t>((now.seconds - read_when_guessing_.seconds) * std::nano::den);
  }
  uint64_t choices[kTiers] = {};
  size_t missed_bytes = 0;
  for (const int expert : demand.experts) {
    choices[census.tiers[expert]] += demand.tokens[expert];
    choices_[first_experts_[number] + expert] += demand.tokens[expert];
    if (census.tiers[expert] == kDisk) missed_bytes += cache.stored_bytes(layer.first + expert);
  }
  for (int tier = 0; tier < kTiers; ++tier) traffic.choices[tier] += choices[tier];
  traffic.needed_bytes += missed_bytes;
  for (const int expert : census.prefetched) traffic.used_prefetches += demand.tokens[expert] > 0;
  prefetcher_.judge(demand, missed_bytes);
  for (int expert = 0; expert < layer.count; ++expert) {
    const int in_cache = layer.first + expert;
    cache.set_frequency(in_cache, demand.frequency_after(expert, cache.frequency(in_cache)));
  }
}

void Store::look_ahead(int number, const ExpertPrediction& prediction) {
  if (prediction.choices == nullptr) return;
  const OffloadedLayer& next = layer(number + 1);
  const Reader::Totals read = read_when_guessing_ = drive.totals();
  const double speed = read.seconds > 0 ? read.bytes / read.seconds : 0;
  traffic.prefetches +=
      prefetcher_.look_ahead(next, Demand(next, prediction.choices, prediction.rows), speed);
}

void Store::mix(const MoeBlock& op, Machine& machine, int number, const std::vector<int>& experts,
                const ExpertPrediction& prediction, const std::function<void()>& make_room) {
  const OffloadedLayer& layer = layers_[number];
  Feed feed(layer, experts, make_room);
  std::vector<FoundExpert> batch;
  bool has_looked = false;
  op.in_batches(machine, [&]() -> const std::vector<FoundExpert>& {
    for (const FoundExpert& done : batch) layer.cache->release_from_ram(layer.first + done.number);
    batch.clear();
    feed.read_on();
    while (feed.can_extend(batch.size()) || (batch.empty() && feed.left() > 0)) {
      batch.push_back(feed.take(machine.pool));
    }
    if (!feed.is_reading() && !std::exchange(has_looked, true)) look_ahead(number, prediction);
    return batch;
  });
}

size_t Store::multiply(const Matmul& op, Machine& machine, int first_chunk) {
  int next = first_chunk;
  size_t bytes = 0;
  op.in_chunks(machine, [&](int matrix) {
    if (next > first_chunk) chunks.release(next - 1);
    Matrix rows = op.matrices[matrix];
    rows.rows = chunks[next].rows;
    bytes += chunks[next].bytes;
    rows.data =
        take_chunk(next++, machine.pool, [] { throw std::logic_error("every slot of the ring is held"); });
    return rows;
  });
  chunks.release(next - 1);
  return bytes;
}

const uint8_t* Store::take_chunk(int number, Pool& pool, const std::function<void()>& make_room) {
  if (chunks[number].on_disk()) traffic.needed_bytes += chunks[number].stored_bytes();
  return chunks.take(number, pool, make_room);
}

void Store::expect(const std::vector<float>& shares) {
  const float always = 1 / (1 - std::exp2(-1 / kHalfLifeTokens));  // the frequency if every token chose it
  for (size_t index = 0; index < experts_.size(); ++index) {
    experts_[index].first->set_frequency(experts_[index].second, shares.at(index) * always);
  }
}

bool Store::preload(const std::vector<int>& experts) {
  const std::unique_lock lock(serving, std::try_to_lock);
  const auto is_being_read = [&](int at) { return experts_[at].first->is_being_read(experts_[at].second); };
  if (!lock || std::any_of(preloading_.begin(), preloading_.end(), is_being_read)) return false;
  for (const int index : experts) experts_.at(index).first->preload(experts_[index].second);
  preloading_ = experts;
  return true;
}

void Store::recover() {
  for (ExpertCache& cache : caches_) cache.clear();
  chunks.clear();
  prefetcher_.forget();
  drive.recover();
}

}  // namespace sluice
