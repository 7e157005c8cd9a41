#include "pool.h"

#include <algorithm>
#include <chrono>

#include "compiler.h"

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kPausesPerYield = 256;
constexpr auto kSpinTime = std::chrono::milliseconds(2);  // outlasts the host's work between two steps
constexpr int kNeighbours = 3;  // other shares that a worker steals from; the caller steals from all
constexpr int kEfficiencyCost = 4;  // a performance core finishes at most this many tasks to another's one

std::mutex kinds_mutex;
CoreKinds latest_kinds;

CoreKinds core_kinds() {
  std::lock_guard lock(kinds_mutex);
  return latest_kinds;
}

// Threads go to the performance cores, then to the efficiency cores, and then to the former's second threads.
int owners_among(int threads, const CoreKinds& kinds) {
  const int efficiency_cores = static_cast<int>(kinds.efficiency.size());
  return std::max({1, std::min(threads, kinds.performance_cores), threads - efficiency_cores});
}

// Spins for at most kSpinTime, and returns whether `ready` became true.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int pause = 0; pause < kPausesPerYield; ++pause) {
      if (ready()) return true;
      SLUICE_PAUSE();
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

void set_core_kinds(const CoreKinds& kinds) {
  std::lock_guard lock(kinds_mutex);
  latest_kinds = kinds;
}

int Pool::Share::size() const {
  const uint64_t range = range_;
  return static_cast<int>((range >> 32) - (range & UINT32_MAX));
}

int Pool::Share::take(bool from_front, int to_leave) {
  uint64_t range = range_;
  while (true) {
    const int begin = static_cast<int>(range & UINT32_MAX), end = static_cast<int>(range >> 32);
    if (end - begin <= to_leave) return kNone;
    if (range_.compare_exchange_weak(range, from_front ? pack(begin + 1, end) : pack(begin, end - 1))) {
      return from_front ? begin : end - 1;
    }
  }
}

Pool::Pool(int threads) : threads_(threads), kinds_(core_kinds()), shares_(owners_among(threads, kinds_)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread, neighbours = std::min(kNeighbours, owners() - 1)] {
        const bool owner = thread < owners();
        const Confinement confinement(owner ? kinds_.performance : kinds_.efficiency);
        name_thread("sluice-cpu");
        const int to_leave = owner ? 0 : kEfficiencyCost;
        while (await_work(thread, to_leave)) work(thread, neighbours, to_leave);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int count, const void* context, Function function) {
  function_ = function;
  context_ = context;
  unfinished_ = count;
  const int used = std::min(owners(), count);
  for (int thread = used - 1; thread >= 0; --thread) {
    const int64_t total = count;
    shares_[thread].assign(static_cast<int>(total * thread / used),
                           static_cast<int>(total * (thread + 1) / used));
  }
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    sleepers_ = 0;
    wake_.notify_all();
  }
  work(0, used - 1, 0);
  while (!spin_until([this] { return unfinished_ == 0; })) {
  }
}

void Pool::work(int thread, int neighbours, int to_leave) {
  int finished = 0;
  for (int distance = 0; distance <= neighbours; ++distance) {
    Share& share = shares_[(thread + distance) % owners()];
    const bool own = distance == 0 && thread < owners();
    for (int index; (index = share.take(own, to_leave)) != Share::kNone; ++finished) {
      function_(context_, index, thread);
    }
  }
  if (finished) unfinished_ -= finished;
}

bool Pool::await_work(int thread, int to_leave) {
  const Share& share = shares_[thread % owners()];
  const auto ready = [&] { return share.size() > to_leave || stopping_; };
  while (!spin_until(ready)) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!ready()) wake_.wait(lock);
  }
  return !stopping_;
}

}  // namespace sluice
