#include "disk/dispatcher.h"

#include <algorithm>
#include <system_error>
#include <thread>
#include <utility>

#include "compiler.h"
#include "disk/workers.h"

namespace sluice {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr auto kRetryPause = std::chrono::microseconds(100);
constexpr int kPausesPerYield = 64;
constexpr int kWokenAtOnce = 2;  // each woken worker wakes as many more, so no one thread wakes them all
// The timeout is counted in short sleeps, because the clock keeps running while the process is suspended.
constexpr int kNapsOfPatience = 60;

// Splits `bytes` into the fewest equal parts of at most `most` bytes, and returns the first part's size.
size_t first_part(size_t bytes, size_t most) {
  const size_t parts = (bytes + most - 1) / most;
  return std::min(bytes, (bytes / parts + kSectorBytes - 1) / kSectorBytes * kSectorBytes);
}

void spin_briefly(const Arrival& arrival) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int pause = 0; pause < kPausesPerYield; ++pause) {
      if (arrival.landed()) return;
      SLUICE_PAUSE();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
}

}  // namespace

Dispatcher::~Dispatcher() {
  {
    Lock lock(mutex_);
    stopping_ = true;
  }
  // A worker may be about to wake another, so all of them are joined before any is destroyed.
  for (Lane& lane : lanes_) {
    for (const auto& worker : lane.workers) worker->wake();
  }
  for (Lane& lane : lanes_) {
    for (const auto& worker : lane.workers) worker->join();
  }
}

Outcome Dispatcher::hire(Method method) { return hire(method, Lock(mutex_)); }

Outcome Dispatcher::hire(Method method, const Lock&) {
  auto& workers = lane_of(method).workers;
  if (!workers.empty()) return 0;
  const size_t wanted = worker_count(method);
  workers.reserve(wanted);
  lane_of(method).idle.reserve(wanted);
  try {
    while (workers.size() < wanted) workers.push_back(start_worker(method, *this));
  } catch (const std::system_error& error) {
    if (workers.empty()) return -error.code().value();
  }
  return 0;
}

void Dispatcher::start(DiskFile& file, const Extent& extent, uint8_t* buffer, Arrival& arrival) {
  if (extent.bytes == 0) return;
  const size_t lead = extent.lead();
  const Piece whole{&file, file.method(), extent.offset - lead, lead + extent.bytes, buffer, &arrival};
  Lock lock(mutex_);
  if (unfinished_++ == 0) busy_since_ = Clock::now();
  ++arrival.unfinished_;
  arrival.file_ = &file;
  if (extent.offset > file.size() || extent.bytes > file.size() - extent.offset) {
    return finish(whole, file.truncated(file.size(), extent.offset + extent.bytes));
  }
  enqueue(whole, false, lock);
}

void Dispatcher::enqueue(const Piece& piece, bool first, Lock& lock) {
  if (const Outcome outcome = hire(piece.method, lock)) return finish(piece, piece.file->unreadable(outcome));
  being_read_.resize(std::max<size_t>(being_read_.size(), piece.file->drive + 1));
  Lane& lane = lane_of(piece.method);
  first ? lane.waiting.push_front(piece) : lane.waiting.push_back(piece);
  if (lane.waiting.size() == 1) wake(lane, lock);  // otherwise the taker of an earlier piece does this
}

// Wakes some idle workers and releases the lock.
void Dispatcher::wake(Lane& lane, Lock& lock) {
  Worker* chosen[kWokenAtOnce];
  int count = 0;
  for (; count < kWokenAtOnce && !lane.idle.empty(); lane.idle.pop_back()) chosen[count++] = lane.idle.back();
  lock.unlock();
  for (int index = 0; index < count; ++index) chosen[index]->wake();
}

// Returns the first waiting piece of the drive that is reading the fewest, so that no drive idles.
std::deque<Piece>::iterator Dispatcher::next_piece(Lane& lane) {
  if (being_read_.size() == 1) return lane.waiting.begin();
  return std::min_element(lane.waiting.begin(), lane.waiting.end(), [this](const Piece& a, const Piece& b) {
    return being_read_[a.file->drive] < being_read_[b.file->drive];
  });
}

std::optional<Piece> Dispatcher::take(Method method, Worker& worker) {
  Lock lock(mutex_);
  Lane& lane = lane_of(method);
  lane.idle.erase(std::remove(lane.idle.begin(), lane.idle.end(), &worker), lane.idle.end());
  if (lane.waiting.empty() || stopping_) {
    lane.idle.push_back(&worker);
    return std::nullopt;
  }
  const auto next = next_piece(lane);
  Piece& rest = *next;
  Piece piece = rest;
  ++being_read_[piece.file->drive];
  piece.needed = first_part(rest.needed, piece_bytes(method));
  if (piece.needed == rest.needed) {
    lane.waiting.erase(next);
  } else {
    rest.advance(piece.needed);
    ++piece.arrival->unfinished_;
    ++unfinished_;
  }
  if (!lane.waiting.empty()) wake(lane, lock);
  return piece;
}

void Dispatcher::report(Piece piece, Outcome outcome) {
  DiskFile& file = *piece.file;
  const size_t count = outcome > 0 ? static_cast<size_t>(outcome) : 0;
  if (count && file.method() == Method::kBuffered) file.handle().drop_cached(piece.offset, piece.asked());
  const bool transient = is_transient(outcome);
  if (transient) std::this_thread::sleep_for(kRetryPause);

  // A write updates the file's timestamp before any byte, so checking after the read misses no change.
  std::string problem = file.change();
  const bool again = count || transient || (is_refusal(outcome) && file.step_down(piece.method));
  if (problem.empty() && !again) problem = file.unreadable(outcome);

  Lock lock(mutex_);
  if (stopping_) return;
  --being_read_[file.drive];
  totals_.bytes += count;
  if (!transient) {
    ++answers_;
    silent_ = false;
  }
  if (!problem.empty() || count >= piece.needed) return finish(piece, problem);
  if (silent_) return finish(piece, file.silent(patience_seconds_));
  piece.advance(count < kSectorBytes ? count : count - (piece.offset + count) % kSectorBytes);
  piece.method = file.method();
  enqueue(piece, true, lock);
}

void Dispatcher::finish(const Piece& piece, const std::string& problem) {
  Arrival& arrival = *piece.arrival;
  if (arrival.problem_.empty()) arrival.problem_ = problem;
  if (--unfinished_ == 0)
    totals_.seconds += std::chrono::duration<double>(Clock::now() - busy_since_).count();
  const bool awaited = awaited_ == &arrival;
  if (--arrival.unfinished_ == 0 && awaited) landed_.notify_one();
}

std::string Dispatcher::await(Arrival& arrival) {
  if (!arrival.landed()) spin_briefly(arrival);
  if (!arrival.landed()) {
    Lock lock(mutex_);
    if (!sleep_until_landed(arrival, lock)) {
      silent_ = true;
      for (Lane& lane : lanes_) {
        for (const Piece& piece : lane.waiting) finish(piece, piece.file->silent(patience_seconds_));
        lane.waiting.clear();
      }
      // The arrival keeps its error: when its other reads complete, the abandoned ones are still missing.
      if (!arrival.landed()) return arrival.file_->silent(patience_seconds_);
    }
  }
  return std::exchange(arrival.problem_, {});
}

bool Dispatcher::sleep_until_landed(const Arrival& arrival, Lock& lock) {
  const std::chrono::duration<double> nap(patience_seconds_ / kNapsOfPatience);
  awaited_ = &arrival;
  for (int naps = 0; naps < (silent_ ? 1 : kNapsOfPatience);) {
    const uint64_t answers = answers_;
    if (landed_.wait_for(lock, nap, [&] { return arrival.landed(); })) break;
    naps = answers == answers_ ? naps + 1 : 0;
  }
  awaited_ = nullptr;
  return arrival.landed();
}

Reader::Totals Dispatcher::totals() const {
  Lock lock(mutex_);
  Reader::Totals totals = totals_;
  if (unfinished_) totals.seconds += std::chrono::duration<double>(Clock::now() - busy_since_).count();
  return totals;
}

}  // namespace sluice
