#include "offload/source.h"

#include <cstring>

namespace sluice {
namespace {

size_t room(const Table& table) { return table.extent.bytes ? Extent::room(table.extent.bytes) : 0; }

}  // namespace

Source::Source(int file, uint64_t offset, size_t bytes, Factor factor, int paired_rows,
               std::shared_ptr<const Packing> packing)
    : extent{file, offset, bytes}, paired_rows(paired_rows), factor_(factor), packing_(std::move(packing)) {
  if (factor.stored_bytes) extent.bytes = bytes / block_bytes() * factor.stored_bytes;
}

size_t Source::stored_bytes() const {
  if (!packing_) return extent.bytes;
  size_t bytes = 0;
  for (const Table& table : packing_->tables) bytes += table.extent.bytes;
  return bytes;
}

void Source::list_reads(uint8_t* buffer, std::vector<Read>& reads) const {
  if (!packing_) return reads.push_back({extent, buffer});
  for (const Table& table : packing_->tables) {
    reads.push_back({table.extent, buffer});
    buffer += room(table);
  }
}

void Source::complete(uint8_t* buffer, uint8_t* scratch, Pool& pool, Drive& drive) const {
  if (!packing_) return insert_factors(buffer + lead());
  std::array<const uint8_t*, kRoles> stored;
  const uint8_t* at = buffer;
  for (int role = 0; role < kRoles; at += room(packing_->tables[role++])) {
    stored[role] = at + packing_->tables[role].extent.lead();
  }
  if (const char* problem = packing_->repack(stored, scratch, buffer, pool))
    drive.damaged(extent.file, problem);
}

// Inserts the factor before each block, in place. It moves the last block first.
void Source::insert_factors(uint8_t* bytes) const {
  for (size_t block = factor_.stored_bytes ? extent.bytes / factor_.stored_bytes : 0; block-- > 0;) {
    uint8_t* place = bytes + block * block_bytes();
    std::memmove(place + sizeof factor_.value, bytes + block * factor_.stored_bytes, factor_.stored_bytes);
    std::memcpy(place, &factor_.value, sizeof factor_.value);
  }
}

}  // namespace sluice
