// The store's wrapper around the disk reader.
//
// A failed read does not interrupt a step, because the GPU is already running the rest of it. The failure is
// recorded, nothing more is read, the step finishes on whatever the buffers hold, and the engine discards it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "disk/reader.h"

namespace sluice {

// Tracks the reads into one slot.
struct Landing {
  Arrival arrival;
  bool awaited = true;
};

class Drive {
 public:
  int open(const std::string& path, uint64_t size, int64_t modified_ns) {
    if (!reader_) reader_.emplace();
    return reader_->open(path, size, modified_ns);
  }

  // Starts reading `count` extents into a slot, replacing whatever was read into it before.
  void start(Landing& landing, const Extent* extents, uint8_t* const* buffers, int count) {
    if (!failed_ && !landing.awaited) {
      const std::string problem = settle(landing);  // those bytes are unwanted, so only a timeout matters
      if (!landing.awaited) fail(problem);
    }
    if (failed_) return;
    landing.awaited = false;
    for (int index = 0; index < count; ++index)
      if (extents[index].bytes) reader_->start(extents[index], buffers[index], landing.arrival);
  }

  // Waits for a slot's reads. Returns true only to the one call that sees them succeed.
  bool await(Landing& landing) {
    if (failed_ || landing.awaited) return false;
    if (const std::string problem = settle(landing); !problem.empty()) fail(problem);
    return !failed_;
  }

  std::string failure() const {
    std::lock_guard lock(mutex_);
    return failure_;
  }

  // Clears the failure. Every slot must have been emptied first.
  void recover() { fail(""); }

  Reader::Totals totals() const { return reader_ ? reader_->totals() : Reader::Totals{}; }
  std::string method() const { return reader_ ? reader_->method() : ""; }

 private:
  std::string settle(Landing& landing) {
    const std::string problem = reader_->await(landing.arrival);
    landing.awaited = landing.arrival.landed();
    return problem;
  }

  void fail(const std::string& problem) {
    std::lock_guard lock(mutex_);
    failure_ = problem;
    failed_ = !problem.empty();
  }

  std::optional<Reader> reader_;
  mutable std::mutex mutex_;
  std::string failure_;
  std::atomic<bool> failed_{false};
};

}  // namespace sluice
