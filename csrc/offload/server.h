// A thread that runs the host's part of each step alongside the GPU, in the order the steps were launched.
#pragma once

#include "offload/worker.h"

namespace sluice {

class Server {
 public:
  Server(std::shared_ptr<Store> store, const Kernels& kernels, int threads, Scratch scratch, Mailbox* mailbox,
         Pinned pinned, Slots staging_buffers, double move_cost);
  ~Server() { close(); }

  void submit(std::shared_ptr<const Calls> calls);

  // Waits for all submitted calls and releases what they held. The GPU must have finished their steps.
  void rest();

  // Returns the error that stopped the thread, if any. The GPU then stops waiting, and its results are wrong.
  std::string failure() const;

  void close();

  OffloadWorker offload_worker;

 private:
  struct Submitted {
    std::shared_ptr<const Calls> calls;
    std::shared_ptr<const LongSpans> long_spans;
  };

  void serve();

  std::shared_ptr<Store> store_;
  std::optional<Machine> machine_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Submitted> queue_;  // the front entry is the one running
  bool stopped_ = false;
  std::string failure_;
  std::thread thread_;
};

}  // namespace sluice
