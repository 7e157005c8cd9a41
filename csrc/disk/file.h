// A model file, with its read method and the error messages for when reading fails.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "disk/handle.h"

namespace sluice {

// If the system refuses io_uring or direct reads for a file, the file falls back to the next method.
enum class Method { kRing, kDirect, kBuffered, kMemory };

class DiskFile {
 public:
  // Uses the best method that the file system allows, from `best` down. A file on a RAM-backed file system is
  // copied by threads, unless the method is `forced`. Throws std::runtime_error.
  DiskFile(const std::string& path, Handle::Stamp expected, Method best, bool forced);

  const Handle& handle() const { return *handle_; }
  uint64_t size() const { return expected_.size; }
  Method method() const { return method_; }

  int drive = 0;  // see `Reader::open`

  // Falls back from the `refused` method, and returns false if there is no simpler one.
  bool step_down(Method refused);

  // Each of these returns a one-line message for the user. `change` returns "" while the file is unchanged.
  std::string change() const;
  std::string truncated(uint64_t size, uint64_t needed) const;
  std::string unreadable(Outcome outcome) const;
  std::string silent(double seconds) const;

 private:
  std::string name_;
  Handle::Stamp expected_;
  std::optional<Handle> handle_;
  std::atomic<Method> method_;
  std::mutex stepping_;
};

// Returns the text as one line of valid UTF-8, with control characters and invalid bytes written as \xNN.
std::string printable(const std::string& text);

}  // namespace sluice
