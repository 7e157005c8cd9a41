// Reads byte ranges from model files asynchronously, many at a time, bypassing the page cache.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace sluice {

constexpr size_t kSectorBytes = 4096;  // the alignment of a direct read's offset, length and buffer

struct Extent {
  int file;  // the number that `Reader::open` returned
  uint64_t offset;
  size_t bytes;

  // The extent's bytes start `lead()` bytes into its buffer, which is sector-aligned and `room(bytes)` long.
  size_t lead() const { return offset % kSectorBytes; }
  static constexpr size_t room(size_t bytes) {
    return (bytes + kSectorBytes - 1) / kSectorBytes * kSectorBytes + kSectorBytes;
  }
};

class DiskFile;
class Dispatcher;

// Tracks the completion of some reads. Neither it nor their buffers may move until `landed()` is true.
class Arrival {
 public:
  bool landed() const { return unfinished_.load(std::memory_order_acquire) == 0; }

 private:
  friend class Dispatcher;
  std::atomic<int> unfinished_{0};
  const DiskFile* file_ = nullptr;  // the file of the latest read
  std::string problem_;             // the first error since the last `await`
};

// Only one thread at a time may call `open`, `start` and `await`. Any thread may call `totals`.
class Reader {
 public:
  struct Totals {
    uint64_t bytes;  // bytes that the system delivered, including alignment padding
    double seconds;  // time during which at least one read was in flight
  };

  static constexpr double kPatienceSeconds = 60;  // how long to wait for a drive that does not answer

  // Throws std::runtime_error with a one-line message if SLUICE_READER asks for an unavailable method.
  explicit Reader(double patience_seconds);
  Reader() : Reader(kPatienceSeconds) {}
  ~Reader();  // blocks until no read can write to a buffer any more

  // `size` and `modified_ns` are the file's values from when its header was read. Throws std::runtime_error
  // with a one-line message if the file cannot be opened or has changed. Drives are numbered from 0.
  int open(const std::string& path, uint64_t size, int64_t modified_ns, int drive = 0);

  // Starts a read without blocking, however many are in flight. A drive's reads begin in call order, and
  // drives take turns. One arrival may track several reads, and may be reused after `await`.
  void start(const Extent& extent, uint8_t* buffer, Arrival& arrival);

  // Blocks until the arrival's reads complete or the drive times out. Returns "" if every byte came from an
  // unchanged file, and otherwise a one-line message for the user. After a timeout the arrival has not
  // landed, and its buffers may still be written to.
  std::string await(Arrival& arrival);

  Totals totals() const;
  std::string method() const;  // such as "io_uring, direct" or "pread, buffered"

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice
