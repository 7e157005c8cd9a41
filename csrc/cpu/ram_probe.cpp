#include "ram_probe.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

#include "compiler.h"
#include "pool.h"
#include "processor.h"
#include "stream_order.h"
#include "system.h"

#if defined(SLUICE_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(SLUICE_X86)
#include <immintrin.h>
#endif

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kTaskBytes = size_t{256} << 10;

// A server's last-level cache can hold the whole buffer, so its lines are flushed before each pass.
#if defined(SLUICE_X86)

#if defined(_MSC_VER) && !defined(__clang__)
#define SLUICE_FLUSH _mm_clflushopt
#else
#define SLUICE_FLUSH __builtin_ia32_clflushopt  // clang-cl's headers hide what the flags do not enable
__attribute__((target("clflushopt")))
#endif
void evict(uint8_t* data) {
  static const bool possible = can_run_clflushopt();  // processors without it have small caches
  if (!possible) return;
  for (size_t at = 0; at < kTaskBytes; at += kCacheLine) SLUICE_FLUSH(data + at);
  _mm_mfence();
}

#elif defined(__aarch64__) && defined(__linux__)

void evict(uint8_t* data) {
  for (size_t at = 0; at < kTaskBytes; at += kCacheLine) {
    __asm__ volatile("dc civac, %0" : : "r"(data + at) : "memory");
  }
  __asm__ volatile("dsb ish" : : : "memory");
}

#else

void evict(uint8_t*) {}

#endif

// Reads with the kernels' prefetch pattern. One load fetches a whole line, so vector width does not matter.
void touch(const uint8_t* data) {
  for (size_t line = 0; line < kTaskBytes / kCacheLine; ++line, data += kCacheLine) {
    SLUICE_PREFETCH_L1(data + kStreamDistance + stream_order.shifts[line % kPageLines]);
    [[maybe_unused]] const uint8_t loaded = *static_cast<const volatile uint8_t*>(data);
  }
}

}  // namespace

double measure_ram(int threads, size_t bytes, double seconds) {
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  const int tasks = static_cast<int>(bytes / kTaskBytes);
  const Pages pages(bytes);
  Pool pool(threads);
  const auto each = [&](auto action) {
    pool.run(tasks, [&](int task, int) { action(pages.data() + task * kTaskBytes); });
  };

  each([](uint8_t* data) { std::memset(data, 1, kTaskBytes); });  // else all pages map the zero page
  std::vector<Clock::duration> passes;
  do {
    each(evict);
    const auto began = Clock::now();
    each(touch);
    passes.push_back(Clock::now() - began);
  } while (Clock::now() < deadline);
  std::sort(passes.begin(), passes.end());
  const std::chrono::duration<double> median = passes[passes.size() / 2];
  return static_cast<double>(tasks * kTaskBytes) / median.count();
}

}  // namespace sluice
