// Software prefetching. A burst of requests stalls the arithmetic, so kernels spread them through it.
#pragma once

#include "kernels/common.h"

namespace sluice::SLUICE_ISA {

constexpr int kStreamDistance = 8192;  // how far ahead a kernel that reads from front to back prefetches

SLUICE_INLINE void prefetch_run(const void* first, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine)
    SLUICE_PREFETCH_L1(static_cast<const uint8_t*>(first) + at);
}

// Prefetches two runs of `bytes` each, evenly over a number of steps.
class Lookahead {
 public:
  Lookahead(const void* first, const void* second, size_t bytes, int steps)
      : first_(static_cast<const uint8_t*>(first)),
        second_(static_cast<const uint8_t*>(second)),
        bytes_(static_cast<int>(bytes)),
        step_bytes_(ceil_divide(bytes_, steps)) {}

  SLUICE_INLINE void step(int count = 1) {
    for (due_ = lesser(due_ + count * step_bytes_, bytes_); done_ < due_; done_ += kCacheLine) {
      SLUICE_PREFETCH_L2(first_ + done_);
      SLUICE_PREFETCH_L2(second_ + done_);
    }
  }

 private:
  const uint8_t *first_, *second_;
  int bytes_, step_bytes_, due_ = 0, done_ = 0;
};

}  // namespace sluice::SLUICE_ISA
