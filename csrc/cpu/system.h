// The operating system calls that the standard library does not provide.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

namespace sluice {

// Zeroed memory mapped from the operating system, on huge pages if it grants them. Throws std::bad_alloc.
class Pages {
 public:
  explicit Pages(size_t bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  uint8_t* data() const { return data_; }

 private:
  void* mapping_;
  size_t mapped_bytes_;
  uint8_t* data_;
};

// Keeps the calling thread on these logical processors while it lives. An empty list changes nothing. They are
// Linux's CPU numbers, or Windows' CPU set IDs.
class Confinement {
 public:
  explicit Confinement(const std::vector<int>& processors);
  ~Confinement();
  Confinement(const Confinement&) = delete;
  Confinement& operator=(const Confinement&) = delete;

 private:
  bool confined_ = false;
#if defined(__linux__)
  cpu_set_t earlier_;
#endif
};

// Labels the calling thread for debuggers and process listings.
void name_thread(const char* name);

// Sleeps for about this long. On Windows, std::this_thread::sleep_for takes up to 16 ms however short it is.
void nap(std::chrono::microseconds time);

// Returns "" for a variable that is not set.
std::string environment_variable(const char* name);

}  // namespace sluice
