// The VRAM and RAM caches for the experts of all layers whose matrices have the same sizes.
//
// An expert's frequency counts how often it was chosen, with older choices decaying. VRAM admits an expert
// only in place of a less frequent one. RAM must take whatever is read, and evicts its least frequent expert,
// so rare experts pass through a few slots and leave the frequent ones alone.
#pragma once

#include <memory>

#include "offload/drive.h"
#include "offload/slot_pool.h"
#include "offload/source.h"
#include "ops/ops.h"

namespace sluice {

enum Tier : uint8_t { kVram, kRam, kDisk, kTiers };

// The size of one of an expert's matrices, and its byte offset within a slot of each tier.
struct SlotPart {
  size_t bytes, ram_at, vram_at;
};
using SlotParts = std::array<SlotPart, kExpertMatrices>;

// Experts are numbered consecutively across all the cache's layers.
class ExpertCache {
 public:
  // If `ram` has no slots, every expert is permanently in RAM. If any expert has a packing or paired rows,
  // one more slot follows the last, as scratch memory.
  ExpertCache(Drive& drive, uint8_t* memory, const SlotParts& slot_parts, int experts, Slots ram, Slots vram);

  // Adds an expert. Each matrix is at an offset in a file or, if RAM has all the experts, in `memory`.
  void add(const std::array<Source, kExpertMatrices>& matrices) { sources_.push_back(matrices); }
  int added() const { return static_cast<int>(sources_.size()); }

  size_t expert_bytes() const { return parts[0].bytes + parts[1].bytes + parts[2].bytes; }
  size_t stored_bytes(int expert) const;
  int drive(int expert) const { return drive_.drive_of(sources_[expert].back().extent.file); }
  int ram_slots() const { return ram_.slots.count; }
  size_t vram_slot_bytes() const { return vram_.slots.bytes; }
  Tier tier(int expert) const { return vram_.has(expert) ? kVram : in_ram(expert) ? kRam : kDisk; }
  float frequency(int expert) const { return frequency_[expert]; }
  void set_frequency(int expert, float frequency);

  // Protects an expert from eviction from RAM. If it is not there, starts reading it into a slot whose
  // frequency is below `frequency`, and returns false if there is no such slot.
  bool hold_in_ram(int expert, float frequency = kAnyFrequency);
  void release_from_ram(int expert);

  // Starts reading an expert that is only on disk, if a slot is still empty.
  void preload(int expert);
  bool is_being_read(int expert) const { return ram_.has(expert) && !has_landed(expert); }
  bool has_landed(int expert) const;
  ExpertBytes await(int expert, Pool& pool);

  // Returns the offset in `memory` at which an expert's bytes end. The expert must be in RAM.
  size_t ram_end(int expert) const;

  // Returns the frequency of the expert that VRAM would give up first.
  float coldest_in_vram() const { return vram_.least_frequency(); }
  bool deserves_vram(int expert) const { return vram_.coldest_below(frequency_[expert]) != kNone; }

  // Protects an expert from eviction from VRAM, and returns its slot's offset. If it is not there, it takes a
  // less frequent expert's slot, which the caller must fill. Returns nothing if there is no such slot.
  std::optional<size_t> hold_in_vram(int expert);
  void release_from_vram(int expert) { vram_.release(expert); }

  // Empties both tiers and drops every hold.
  void clear();

  const SlotParts parts;

 private:
  bool in_ram(int expert) const { return ram_.slots.count == 0 || ram_.has(expert); }
  uint8_t* buffer(int expert, int part) const;

  Drive& drive_;
  uint8_t* memory_;
  SlotPool ram_, vram_;
  std::vector<float> frequency_;
  std::vector<std::array<Source, kExpertMatrices>> sources_;
  std::unique_ptr<Landing[]> landings_;  // one per RAM slot
};

}  // namespace sluice
