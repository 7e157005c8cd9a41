// The persistent, work-stealing thread pool.
//
// `run` gives each thread one consecutive share of the tasks, so that it reads memory sequentially. A thread
// takes from the front of its own share and then steals from the back of others. A run ends when its tasks
// are done, without waiting for every thread, so a thread that is asleep or has no core delays nobody.
//
// A thread on an efficiency core has no share. It only steals, and always leaves the owner enough tasks to
// outlast the stolen one, so a run does not end later for its help.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"
#include "system.h"

namespace sluice {

// The logical processors of a hybrid CPU, as `Confinement` numbers them. Other CPUs have none listed.
struct CoreKinds {
  std::vector<int> performance, efficiency;
  int performance_cores = 0;
};

void set_core_kinds(const CoreKinds& kinds);  // for the pools that are made later

class Pool {
 public:
  // `threads` includes the caller of `run`, which is thread 0.
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Keeps the caller of `run` on the performance cores while the result lives.
  Confinement confine_caller() const { return Confinement(kinds_.performance); }

  // Calls `task(index, thread)` for every index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    dispatch(count, &task, [](const void* context, int index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
  }

 private:
  using Function = void (*)(const void* context, int index, int thread);

  class alignas(2 * kCacheLine) Share {
   public:
    static constexpr int kNone = -1;
    void assign(int begin, int end) { range_ = pack(begin, end); }
    int size() const;
    int take(bool from_front, int to_leave);

   private:
    static uint64_t pack(uint64_t begin, uint64_t end) { return begin | end << 32; }
    std::atomic<uint64_t> range_{0};
  };

  void dispatch(int count, const void* context, Function function);
  int owners() const { return static_cast<int>(shares_.size()); }
  void work(int thread, int neighbours, int to_leave);
  bool await_work(int thread, int to_leave);
  void stop();

  const int threads_;
  const CoreKinds kinds_;
  std::vector<Share> shares_;  // one for each of the first threads, which are on performance cores
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};

  // A thread reads the function only while it holds a task, and the run cannot end during that time.
  alignas(2 * kCacheLine) Function function_ = nullptr;
  const void* context_ = nullptr;
  alignas(2 * kCacheLine) std::atomic<int> unfinished_{0};
};

}  // namespace sluice
