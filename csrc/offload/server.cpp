#include "offload/server.h"

namespace sluice {

Server::Server(std::shared_ptr<Store> store, const Kernels& kernels, int threads, Scratch scratch,
               Mailbox* mailbox, Pinned pinned, Slots staging_buffers, double move_cost)
    : offload_worker(*store, mailbox, pinned, staging_buffers, move_cost),
      store_(std::move(store)),
      machine_(std::in_place, kernels, threads, scratch),
      thread_(&Server::serve, this) {}

void Server::submit(std::shared_ptr<const Calls> calls) {
  std::lock_guard lock(mutex_);
  if (stopped_) return;
  queue_.push_back({std::move(calls), store_->long_spans});
  changed_.notify_all();
}

void Server::rest() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return queue_.empty() || stopped_; });
  if (!stopped_) offload_worker.rest();
}

std::string Server::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

void Server::close() {
  if (!thread_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
    changed_.notify_all();
  }
  offload_worker.queue.close();
  thread_.join();
  machine_.reset();
}

void Server::serve() {
  name_thread("sluice-store");
  const Confinement confinement = machine_->pool.confine_caller();
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !queue_.empty() || stopped_; });
    if (stopped_) return;
    const std::shared_ptr<const Calls> calls = queue_.front().calls;
    offload_worker.long_spans = queue_.front().long_spans;
    lock.unlock();
    try {
      const std::lock_guard serving(store_->serving);
      for (const auto& call : *calls) {
        if (!offload_worker.queue.gpu_gave_up()) call(*machine_);
      }
      lock.lock();
    } catch (const std::exception& error) {
      lock.lock();
      if (!offload_worker.queue.gpu_gave_up()) {
        failure_ = error.what();
        stopped_ = true;
        offload_worker.queue.close();
      }
    }
    queue_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace sluice
