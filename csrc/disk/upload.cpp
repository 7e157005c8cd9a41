#include "disk/upload.h"

#include <cstring>
#include <system_error>

namespace sluice {
namespace {

using OnHandle = int (*)(uintptr_t context_or_stream);
using Copy = int (*)(uint64_t target, const void* source, size_t bytes, uintptr_t stream);
using Launch = int (*)(uintptr_t kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       unsigned shared_bytes, uintptr_t stream, void** parameters, void** extra);

void unpair(const Upload::Piece& piece, uint8_t* rows) {
  const size_t size = piece.row_bytes, run = piece.paired_rows;
  std::vector<uint8_t> stored(run * size);
  for (uint8_t* first = rows; first < rows + piece.rows * size; first += stored.size()) {
    std::memcpy(stored.data(), first, stored.size());
    for (size_t row = 0; row < run; ++row) {
      std::memcpy(first + (row / 2 + row % 2 * (run / 2)) * size, &stored[row * size], size);
    }
  }
}

}  // namespace

Upload::Upload(Driver driver, const std::vector<Source>& sources, std::vector<Piece> pieces,
               const std::vector<uintptr_t>& buffers)
    : driver_(driver), pieces_(std::move(pieces)) {
  try {
    for (const auto& [path, expected] : sources) {
      Handle::Stamp found;
      if (files_.emplace_back(std::make_unique<Handle>(path))->stamp(found) < 0 ||
          found.size != expected.size || found.modified_ns != expected.modified_ns) {
        failed_ = true;
      }
    }
    for (uintptr_t buffer : buffers) {
      threads_.emplace_back(&Upload::work, this, reinterpret_cast<uint8_t*>(buffer));
    }
  } catch (const std::system_error&) {
    failed_ = true;
  }
}

void Upload::stop() {
  next_ = pieces_.size();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void Upload::work(uint8_t* buffer) {
  if (reinterpret_cast<OnHandle>(driver_.set_context)(driver_.context)) failed_ = true;
  for (size_t index; !failed_ && (index = next_++) < pieces_.size();) {
    if (read(pieces_[index], buffer) && send(pieces_[index], buffer)) {
      ++arrived_;
    } else {
      failed_ = true;
    }
  }
}

bool Upload::read(const Piece& piece, uint8_t* buffer) const {
  for (size_t done = 0, bytes = piece.rows * piece.row_bytes; done < bytes;) {
    const Outcome count = files_[piece.source]->read(buffer + done, bytes - done, piece.offset + done);
    if (count > 0) {
      done += count;
    } else if (!is_transient(count)) {
      return false;
    }
  }
  if (piece.paired_rows) unpair(piece, buffer);
  return true;
}

// The lock keeps a copy and its kernel together in the stream. The wait frees the buffer for the next read.
bool Upload::send(Piece& piece, const uint8_t* buffer) {
  std::unique_lock lock(sending_);
  void* arguments = piece.arguments.data();
  const auto copy = reinterpret_cast<Copy>(driver_.copy);
  const auto launch = reinterpret_cast<Launch>(driver_.launch);
  int status = copy(piece.target, buffer, piece.rows * piece.row_bytes, driver_.stream);
  if (!status && piece.kernel) {
    status = launch(piece.kernel, piece.blocks, 1, 1, piece.threads, 1, 1, 0, driver_.stream, &arguments,
                    nullptr);
  }
  lock.unlock();
  return !reinterpret_cast<OnHandle>(driver_.synchronize)(driver_.stream) && !status;
}

}  // namespace sluice
