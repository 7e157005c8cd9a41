#include "offload/weight_chunks.h"

#include <cstring>

namespace sluice {
namespace {

// Reorders each run of paired rows so that its even rows come before its odd ones.
void unpair(const WeightChunk& chunk, uint8_t* bytes) {
  const size_t row_bytes = chunk.bytes / chunk.rows, half = chunk.paired_rows / 2;
  std::vector<uint8_t> odd(half * row_bytes);
  for (uint8_t* run = bytes; run < bytes + chunk.bytes; run += 2 * odd.size()) {
    for (size_t pair = 0; pair < half; ++pair) {
      std::memcpy(odd.data() + pair * row_bytes, run + (2 * pair + 1) * row_bytes, row_bytes);
      std::memmove(run + pair * row_bytes, run + 2 * pair * row_bytes, row_bytes);
    }
    std::memcpy(run + odd.size(), odd.data(), odd.size());
  }
}

}  // namespace

void WeightChunks::add(const WeightChunk& chunk) {
  if (chunk.on_disk()) streamed_.push_back(static_cast<int>(chunks_.size()));
  chunks_.push_back(chunk);
}

const uint8_t* WeightChunks::take(int number, Pool& pool, const std::function<void()>& make_room) {
  const WeightChunk& chunk = chunks_[number];
  if (!chunk.on_disk()) return memory_ + chunk.extent.offset;
  if (streamed_[next_] != number) {
    next_ = std::lower_bound(streamed_.begin(), streamed_.end(), number) - streamed_.begin();
    started_ = taken_;
  }
  if (taken_ == released_ + ring_.count) make_room();
  read_ahead();
  const int slot = taken_++ % ring_.count;
  next_ = (next_ + 1) % streamed_.size();
  uint8_t* const buffer = memory_ + ring_.at(slot);
  if (drive_.await(landings_[slot])) chunk.complete(buffer, memory_ + ring_.at(ring_.count), pool, drive_);
  uint8_t* const bytes = buffer + chunk.lead();
  if (chunk.paired_rows) unpair(chunk, bytes);
  return bytes;
}

void WeightChunks::release(int number) {
  if (!chunks_[number].on_disk()) return;
  ++released_;
  read_ahead();
}

void WeightChunks::read_ahead() {
  for (; started_ < released_ + ring_.count; ++started_) {
    const WeightChunk& chunk = chunks_[streamed_[(next_ + started_ - taken_) % streamed_.size()]];
    const int slot = started_ % ring_.count;
    std::vector<Read> reads;
    chunk.list_reads(memory_ + ring_.at(slot), reads);
    drive_.start(landings_[slot], reads);
  }
}

}  // namespace sluice
