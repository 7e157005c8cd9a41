// The host's end of the link to a GPU, whose end is kernels/cuda/source/link.cu. It is all in pinned memory.
//
// The GPU posts a step's inputs and later collects the host's answer. The host supplies orders, which the GPU
// takes in turn: bytes to move from RAM to VRAM, and the place of each expert that it is to run. The host
// never calls the driver, so nothing that Python does can hold it up while the GPU waits.
#pragma once

#include <deque>

#include "store/store.h"

namespace sluice {

constexpr int kOrders = 2;  // that may be waiting to be taken
constexpr int kMaxOrderExperts = 128;
constexpr size_t kPlaceBytes = 256;  // the unit of a place

struct Move {
  uint64_t ram_at, vram_at, bytes;
};

struct Order {
  int32_t move_count, unused[3];
  int32_t places[kMaxExperts];  // kPadding for an expert that the GPU leaves alone
  Move moves[kMaxOrderExperts * kExpertMatrices];
};

// The counts wrap around. Each end's fill 128 bytes, the widest line of any cache between the two.
struct Mailbox {
  struct {
    std::atomic<uint32_t> supplied, answered, closed, unused[29];
  } host;
  struct {
    std::atomic<uint32_t> posted, taken, unused[30];
  } device;
  Order orders[kOrders];
};

static_assert(offsetof(Mailbox, orders) == 256 && sizeof(Order) == 13328, "link.py must agree on these");

class Link {
 public:
  Link(Store& store, Mailbox* mailbox) : store_(store), mailbox_(*mailbox) {}

  // Every wait, at both ends, gives up from now on.
  void close() { mailbox_.host.closed = 1; }

  void await_post();
  void answer() { mailbox_.host.answered = posts_; }

  // The next order, with no moves and no places among `experts`.
  Order& open_order(int experts);

  // These add to the open order: a move, and something to do once the GPU has copied its bytes.
  void move(const uint8_t* bytes, size_t count, size_t vram_at);
  void after_taking(std::function<void()> release) {
    releases_.emplace_back(orders_ + 1, std::move(release));
  }

  void supply() { mailbox_.host.supplied = ++orders_; }

  // Waits until the GPU has taken every order that was supplied.
  void drain() { await_taken(orders_); }

 private:
  void await(const std::atomic<uint32_t>& count, uint32_t wanted);
  void await_taken(uint32_t orders);
  void release_taken();

  Store& store_;
  Mailbox& mailbox_;
  uint32_t posts_ = 0, orders_ = 0;
  std::deque<std::pair<uint32_t, std::function<void()>>> releases_;  // each with the count it waits for
};

}  // namespace sluice
