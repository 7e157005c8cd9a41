// Carries pieces of files to a card on threads of its own, so that Python can do other work meanwhile.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "disk/handle.h"

namespace sluice {

class Upload {
 public:
  // The addresses of the CUDA driver's functions, and the context and stream to use.
  struct Driver {
    uintptr_t set_context, copy, launch, synchronize, context, stream;
  };
  struct Source {
    std::string path;
    Handle::Stamp stamp;
  };
  // Rows to copy to `target`, and any kernel that follows. Pieces with a kernel may share a target.
  // In each run of `paired_rows`, the file has row i beside row i + paired_rows / 2.
  struct Piece {
    size_t source;
    uint64_t offset;
    size_t rows, row_bytes, paired_rows;
    uint64_t target;
    uintptr_t kernel;
    unsigned blocks, threads;
    std::string arguments;
  };

  // Starts one thread for each pinned buffer, which must have room for any piece.
  Upload(Driver driver, const std::vector<Source>& sources, std::vector<Piece> pieces,
         const std::vector<uintptr_t>& buffers);
  ~Upload() { stop(); }

  size_t arrived() const { return arrived_; }
  bool failed() const { return failed_; }
  void stop();  // returns once no copy or kernel is under way

 private:
  void work(uint8_t* buffer);
  bool read(const Piece& piece, uint8_t* buffer) const;
  bool send(Piece& piece, const uint8_t* buffer);

  const Driver driver_;
  std::vector<Piece> pieces_;
  std::vector<std::unique_ptr<Handle>> files_;
  std::vector<std::thread> threads_;
  std::mutex sending_;
  std::atomic<size_t> next_{0}, arrived_{0};
  std::atomic<bool> failed_{false};
};

}  // namespace sluice
