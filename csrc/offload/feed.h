// Yields some of a layer's experts in RAM: first those already there, then the others as they are read.
//
// Only a window of reads is in flight, so a step may need more experts than RAM has slots.
#pragma once

#include <deque>
#include <map>

#include "offload/demand.h"

namespace sluice {

// Returns how many experts may be read at once: enough to keep a RAID array busy, but only part of the cache.
inline int read_window(const OffloadedLayer& layer) {
  constexpr size_t kWindowBytes = 256 << 20;
  constexpr int kCacheParts = 8;
  const int fitting = static_cast<int>(kWindowBytes / layer.cache->expert_bytes());
  return std::max(layer.used, std::min(fitting, layer.cache->ram_slots() / kCacheParts));
}

class Feed {
 public:
  // `make_room` must release the experts that were taken earlier and are still held.
  Feed(const OffloadedLayer& layer, const std::vector<int>& experts, std::function<void()> make_room)
      : cache_(*layer.cache),
        first_(layer.first),
        window_(read_window(layer)),
        make_room_(std::move(make_room)) {
    for (const int expert : experts) {
      if (cache_.tier(first_ + expert) == kDisk) {
        unread_.push_back(expert);
        continue;
      }
      cache_.hold_in_ram(first_ + expert);
      (cache_.has_landed(first_ + expert) ? here_ : coming_).push_back(expert);
    }
    interleave_drives();
    read_on();
  }

  int left() const { return static_cast<int>(here_.size() + coming_.size() + unread_.size()); }
  bool is_reading() const { return !coming_.empty() || !unread_.empty(); }

  // Returns whether another expert is ready to join a batch. Newly read ones fill at most a window of slots.
  bool can_extend(size_t batch) const {
    if (!here_.empty()) return true;
    return batch < window_ && !coming_.empty() && cache_.has_landed(first_ + coming_.front());
  }

  // Returns the next expert, which stays held until the caller releases it.
  FoundExpert take(Pool& pool) {
    if (here_.empty() && coming_.empty()) read_on();
    if (here_.empty() && coming_.empty()) make_room_(), read_on();
    std::deque<int>& from = here_.empty() ? coming_ : here_;
    if (from.empty()) throw std::logic_error("every slot of the expert cache is held");
    const int expert = from.front();
    from.pop_front();
    const ExpertBytes bytes = cache_.await(first_ + expert, pool);
    read_on();
    return {expert, bytes};
  }

  // Starts as many reads as the window and the free slots allow.
  void read_on() {
    while (!unread_.empty() && coming_.size() < window_ && cache_.hold_in_ram(first_ + unread_.front())) {
      coming_.push_back(unread_.front());
      unread_.pop_front();
    }
  }

  void keep_only(const Demand& demand) {
    const auto unwanted = [&](int expert) { return demand.tokens[expert] == 0; };
    for (std::deque<int>* queue : {&here_, &coming_, &unread_}) {
      for (const int expert : *queue) {
        if (unwanted(expert) && queue != &unread_) cache_.release_from_ram(first_ + expert);
      }
      queue->erase(std::remove_if(queue->begin(), queue->end(), unwanted), queue->end());
    }
  }

 private:
  // Lets the drives take turns among the unread experts, so that every window has reads for each.
  void interleave_drives() {
    std::map<int, int> counts;
    std::vector<std::pair<int, int>> turns;
    for (const int expert : unread_) turns.emplace_back(counts[cache_.drive(first_ + expert)]++, expert);
    if (counts.size() < 2) return;
    std::sort(turns.begin(), turns.end());
    std::transform(turns.begin(), turns.end(), unread_.begin(), [](const auto& turn) { return turn.second; });
  }

  ExpertCache& cache_;
  int first_;
  size_t window_;
  std::function<void()> make_room_;
  std::deque<int> here_, coming_, unread_;
};

}  // namespace sluice
