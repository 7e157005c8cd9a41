// The hand-off between a recording and a host thread, which runs Python while the recording holds no GIL.
#include <chrono>

#include "ops/ops.h"

namespace sluice {

struct Flags {
  std::atomic<int32_t> requested, answered, timed_out;
};
static_assert(sizeof(Flags) == 3 * sizeof(int32_t));

constexpr auto kPollInterval = std::chrono::microseconds(20);

void Signal::operator()(Machine&) const { ++flags->requested; }

void Wait::operator()(Machine&) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(timeout_seconds);
  while (flags->answered < flags->requested) {
    if (std::chrono::steady_clock::now() > deadline) {
      flags->timed_out = flags->requested.load();
      return;
    }
    nap(kPollInterval);
  }
}

}  // namespace sluice
