// Offloaded dense matrices, split into chunks of whole rows.
//
// Every step takes all the chunks in the same order, so no cache policy is needed. Some chunks stay in RAM.
// The others pass through a ring of slots, and are read as far ahead as the ring allows, even across steps.
#pragma once

#include <functional>
#include <memory>

#include "offload/drive.h"
#include "offload/slot_pool.h"
#include "offload/source.h"

namespace sluice {

struct WeightChunk : Source {
  size_t bytes;  // the size of the chunk's rows in memory
  int rows;

  bool on_disk() const { return extent.file != kNone; }
};

class WeightChunks {
 public:
  // If any chunk on disk has a packing, one more slot follows the ring, as scratch memory.
  WeightChunks(Drive& drive, uint8_t* memory, Slots ring)
      : drive_(drive), memory_(memory), ring_(ring), landings_(std::make_unique<Landing[]>(ring.count)) {}

  void add(const WeightChunk& chunk);
  const WeightChunk& operator[](int number) const { return chunks_.at(number); }

  // Returns a chunk's rows, valid until `release`, which goes in the same order. `make_room` must release all
  // the other chunks.
  const uint8_t* take(int number, Pool& pool, const std::function<void()>& make_room);
  void release(int number);

  // Discards what was read ahead, and drops every hold.
  void clear() { started_ = released_ = taken_; }

 private:
  void read_ahead();

  Drive& drive_;
  uint8_t* memory_;
  Slots ring_;
  std::unique_ptr<Landing[]> landings_;
  std::vector<WeightChunk> chunks_;
  std::vector<int> streamed_;  // the numbers of the chunks that are read from disk
  size_t next_ = 0;            // the index in `streamed_` of the next chunk to be taken
  uint64_t started_ = 0, taken_ = 0, released_ = 0;
};

}  // namespace sluice
