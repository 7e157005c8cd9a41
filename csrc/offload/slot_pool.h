// A pool of equal-sized slots in one tier, which tracks the expert in each.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <vector>

namespace sluice {

constexpr int kNone = -1;
constexpr float kAnyFrequency = std::numeric_limits<float>::max();

// A range of slots in a tier's memory: the first slot's byte offset, the bytes per slot and their count.
struct Slots {
  size_t first, bytes;
  int count;

  size_t at(int slot) const { return first + slot * bytes; }
};

class SlotPool {
 public:
  SlotPool(Slots where, int experts) : slots(where), slot_of_(experts) { clear(); }

  int slot_of(int expert) const { return slot_of_[expert]; }
  bool has(int expert) const { return slot_of_[expert] != kNone; }
  int owner(int slot) const { return states_[slot].owner; }

  // Returns the least frequent slot that is not held, or kNone if there is none below `frequency`.
  int coldest_below(float frequency) const {
    int coldest = kNone;
    for (int slot = 0; slot < slots.count; ++slot) {
      if (states_[slot].frequency < frequency && states_[slot].holds == 0)
        frequency = states_[coldest = slot].frequency;
    }
    return coldest;
  }

  // An empty slot counts as never chosen. Without a slot to give, the result is kAnyFrequency.
  float least_frequency() const {
    const int slot = coldest_below(kAnyFrequency);
    return slot == kNone ? kAnyFrequency : std::max(0.f, states_[slot].frequency);
  }

  void assign(int slot, int expert) {
    if (owner(slot) != kNone) slot_of_[owner(slot)] = kNone;
    states_[slot].owner = expert;
    slot_of_[expert] = slot;
  }

  void set_frequency(int expert, float frequency) {
    if (has(expert)) states_[slot_of(expert)].frequency = frequency;
  }

  // An expert cannot be evicted while it is held.
  void hold(int expert) { ++states_[slot_of(expert)].holds; }
  void release(int expert) { --states_[slot_of(expert)].holds; }

  void clear() {
    states_.assign(slots.count, {});
    std::fill(slot_of_.begin(), slot_of_.end(), kNone);
  }

  const Slots slots;

 private:
  struct State {
    int owner = kNone, holds = 0;
    float frequency = std::numeric_limits<float>::lowest();
  };

  std::vector<State> states_;
  std::vector<int> slot_of_;
};

}  // namespace sluice
