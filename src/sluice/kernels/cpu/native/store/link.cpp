#include "store/link.h"

#include "compiler.h"

namespace sluice {
namespace {

constexpr int kPausesPerYield = 256;
constexpr auto kSpinTime = std::chrono::milliseconds(5);
constexpr auto kNap = std::chrono::microseconds(50);

bool has_reached(uint32_t count, uint32_t wanted) { return static_cast<int32_t>(count - wanted) >= 0; }

}  // namespace

void Link::await_post() {
  await(mailbox_.device.posted, ++posts_);
  release_taken();
}

Order& Link::open_order(int experts) {
  await_taken(orders_ + 1 - kOrders);
  Order& order = mailbox_.orders[orders_ % kOrders];
  order.move_count = 0;
  std::fill_n(order.places, experts, kPadding);
  return order;
}

void Link::move(const uint8_t* bytes, size_t count, size_t vram_at) {
  Order& order = mailbox_.orders[orders_ % kOrders];
  order.moves[order.move_count++] = {static_cast<uint64_t>(bytes - store_.memory()), vram_at, count};
  store_.traffic.moved_bytes += count;
}

void Link::await(const std::atomic<uint32_t>& count, uint32_t wanted) {
  if (has_reached(count, wanted)) return;
  const auto spin_end = std::chrono::steady_clock::now() + kSpinTime;
  while (!mailbox_.host.closed) {
    for (int pause = 0; pause < kPausesPerYield; ++pause) {
      if (has_reached(count, wanted)) return;
      SLUICE_PAUSE();
    }
    if (std::chrono::steady_clock::now() < spin_end) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
  throw std::runtime_error("the link to the GPU is closed");
}

void Link::await_taken(uint32_t orders) {
  await(mailbox_.device.taken, orders);
  release_taken();
}

void Link::release_taken() {
  const uint32_t taken = mailbox_.device.taken;
  for (; !releases_.empty() && has_reached(taken, releases_.front().first); releases_.pop_front()) {
    releases_.front().second();
  }
}

}  // namespace sluice
