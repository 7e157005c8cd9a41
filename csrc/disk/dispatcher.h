// Splits reads into pieces, hands them to worker threads in order, and retries or fails each one.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "disk/file.h"
#include "disk/reader.h"

namespace sluice {

struct Piece {
  DiskFile* file;
  Method method;
  uint64_t offset;
  size_t needed;
  uint8_t* buffer;
  Arrival* arrival;

  // Returns the read size, rounded up to the end of a sector, which may lie past the end of the file.
  size_t asked() const { return needed + (0 - offset - needed) % kSectorBytes; }

  void advance(size_t bytes) {
    offset += bytes;
    buffer += bytes;
    needed -= bytes;
  }
};

// A thread that reads pieces with one `Method`.
class Worker {
 public:
  virtual ~Worker() = default;
  virtual void wake() = 0;  // also takes effect if called just before the worker sleeps
  void join() { thread_.join(); }

 protected:
  std::thread thread_;
};

class Dispatcher {
 public:
  explicit Dispatcher(double patience_seconds) : patience_seconds_(patience_seconds) {}
  ~Dispatcher();

  // Starts the method's workers if they are not running. Returns 0, or the error if none could start.
  Outcome hire(Method method);

  void start(DiskFile& file, const Extent& extent, uint8_t* buffer, Arrival& arrival);
  std::string await(Arrival& arrival);
  Reader::Totals totals() const;

  // Workers call these. A worker that gets no piece is woken when there is one. Each piece is reported once.
  std::optional<Piece> take(Method method, Worker& worker);
  void report(Piece piece, Outcome outcome);
  bool stopping() const { return stopping_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Lane {
    std::deque<Piece> waiting;
    std::vector<Worker*> idle;
    std::vector<std::unique_ptr<Worker>> workers;
  };

  Lane& lane_of(Method method) { return lanes_[static_cast<int>(method)]; }
  Outcome hire(Method method, const Lock& held);
  void enqueue(const Piece& piece, bool first, Lock& lock);
  std::deque<Piece>::iterator next_piece(Lane& lane);
  void wake(Lane& lane, Lock& lock);
  void finish(const Piece& piece, const std::string& problem);
  bool sleep_until_landed(const Arrival& arrival, Lock& lock);

  const double patience_seconds_;
  mutable std::mutex mutex_;
  std::condition_variable landed_;
  std::array<Lane, static_cast<int>(Method::kMemory) + 1> lanes_;
  const Arrival* awaited_ = nullptr;
  std::vector<int> being_read_;  // pieces, by drive
  size_t unfinished_ = 0;  // pieces that are queued or being read
  uint64_t answers_ = 0;   // reads that the drives have answered
  bool silent_ = false;    // a wait timed out, and no drive has answered since
  Reader::Totals totals_{};
  Clock::time_point busy_since_;
  std::atomic<bool> stopping_{false};
};

}  // namespace sluice
