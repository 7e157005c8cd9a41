#include "system.h"

#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>

#if defined(_WIN32)
#include <windows.h>
#if defined(__MINGW64_VERSION_MAJOR)  // Its older headers lack this.
extern "C" WINBASEAPI BOOL WINAPI SetThreadSelectedCpuSets(HANDLE, const ULONG*, ULONG);
#endif
#else
#include <pthread.h>
#include <sys/mman.h>
#endif

namespace sluice {

#if defined(_WIN32)

Pages::Pages(size_t bytes) : mapped_bytes_(bytes ? bytes : 1) {
  mapping_ = VirtualAlloc(nullptr, mapped_bytes_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!mapping_) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping_);
}

Pages::~Pages() { VirtualFree(mapping_, 0, MEM_RELEASE); }

#elif defined(__SANITIZE_ADDRESS__)

// AddressSanitizer guards the ends of heap allocations but not those of mappings, so this uses the heap.
constexpr std::align_val_t kPageAlignment{4096};

Pages::Pages(size_t bytes) : mapped_bytes_(bytes) {
  mapping_ = operator new(bytes, kPageAlignment, std::nothrow);
  if (!mapping_) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(std::memset(mapping_, 0, bytes));
}

Pages::~Pages() { operator delete(mapping_, kPageAlignment); }

#else

constexpr size_t kHugePageBytes = size_t{2} << 20;

Pages::Pages(size_t bytes) : mapped_bytes_(bytes + kHugePageBytes) {
  mapping_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
#if defined(MADV_HUGEPAGE)
  madvise(data_, bytes, MADV_HUGEPAGE);  // if this is refused, the memory keeps ordinary pages
#endif
}

Pages::~Pages() { munmap(mapping_, mapped_bytes_); }

#endif

#if defined(_WIN32)

Confinement::Confinement(const std::vector<int>& processors) {
  const std::vector<ULONG> ids(processors.begin(), processors.end());
  const auto count = static_cast<ULONG>(ids.size());
  confined_ = count && SetThreadSelectedCpuSets(GetCurrentThread(), ids.data(), count);
}

Confinement::~Confinement() {
  if (confined_) SetThreadSelectedCpuSets(GetCurrentThread(), nullptr, 0);
}

#elif defined(__linux__)

Confinement::Confinement(const std::vector<int>& processors) {
  if (processors.empty() || sched_getaffinity(0, sizeof earlier_, &earlier_) != 0) return;
  cpu_set_t chosen{};
  for (const int processor : processors) CPU_SET(processor, &chosen);
  confined_ = sched_setaffinity(0, sizeof chosen, &chosen) == 0;
}

Confinement::~Confinement() {
  if (confined_) sched_setaffinity(0, sizeof earlier_, &earlier_);
}

#else

Confinement::Confinement(const std::vector<int>&) {}
Confinement::~Confinement() = default;

#endif

void name_thread([[maybe_unused]] const char* name) {
#if defined(__linux__)
  pthread_setname_np(pthread_self(), name);
#endif
}

void nap(std::chrono::microseconds time) {
#if defined(_WIN32)
  constexpr DWORD kHighResolution = 2;  // older headers do not name this flag
  if (void* timer = CreateWaitableTimerExW(nullptr, nullptr, kHighResolution, TIMER_ALL_ACCESS)) {
    LARGE_INTEGER due;
    due.QuadPart = -10 * time.count();  // a negative time is relative, in units of 100 ns
    if (SetWaitableTimer(timer, &due, 0, nullptr, nullptr, FALSE)) WaitForSingleObject(timer, INFINITE);
    CloseHandle(timer);
    return;
  }
#endif
  std::this_thread::sleep_for(time);
}

std::string environment_variable(const char* name) {
#if defined(_WIN32)
  // Each C runtime has a copy of the environment, and ours may not be the one that Python changes.
  std::string value(GetEnvironmentVariableA(name, nullptr, 0), '\0');
  value.resize(GetEnvironmentVariableA(name, value.data(), static_cast<DWORD>(value.size())));
  return value;
#else
  const char* value = std::getenv(name);
  return value ? value : "";
#endif
}

}  // namespace sluice
