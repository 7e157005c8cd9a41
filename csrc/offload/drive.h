// The store's wrapper around the disk reader.
//
// A failed read does not interrupt a step, because the GPU is already running the rest of it. The failure is
// recorded, nothing more is read, the step finishes on whatever the buffers hold, and the engine discards it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "disk/file.h"
#include "disk/reader.h"

namespace sluice {

struct Read {
  Extent extent;
  uint8_t* buffer;
};

// Tracks the reads into one slot.
struct Landing {
  Arrival arrival;
  bool awaited = true;
};

class Drive {
 public:
  int open(const std::string& path, uint64_t size, int64_t modified_ns, int drive) {
    if (!reader_) reader_.emplace();
    const int file = reader_->open(path, size, modified_ns, drive);
    drives_.push_back(drive);
    names_.push_back(printable(path));
    return file;
  }

  int drive_of(int file) const { return drives_[file]; }

  // Starts reading into a slot, replacing whatever was read into it before.
  void start(Landing& landing, const std::vector<Read>& reads) {
    if (!failed_ && !landing.awaited) {
      const std::string problem = settle(landing);  // those bytes are unwanted, so only a timeout matters
      if (!landing.awaited) fail(problem);
    }
    if (failed_) return;
    landing.awaited = false;
    for (const Read& read : reads) {
      if (read.extent.bytes) reader_->start(read.extent, read.buffer, landing.arrival);
    }
  }

  // Waits for a slot's reads. Returns true only to the one call that sees them succeed.
  bool await(Landing& landing) {
    if (failed_ || landing.awaited) return false;
    if (const std::string problem = settle(landing); !problem.empty()) fail(problem);
    return !failed_;
  }

  void damaged(int file, const std::string& problem) {
    fail(names_.at(file) + " is damaged: a tensor " + problem + "; download or convert the model again");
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
  std::vector<std::string> names_;  // by file
  std::vector<int> drives_;         // by file
  mutable std::mutex mutex_;
  std::string failure_;
  std::atomic<bool> failed_{false};
};

}  // namespace sluice
