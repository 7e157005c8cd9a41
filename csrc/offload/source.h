// Where an offloaded weight is read from, and how the file's bytes become its quantization blocks.
#pragma once

#include <memory>

#include "offload/drive.h"
#include "offload/repack.h"

namespace sluice {

// Mirrors `Factor` in quant/weight.py. A `stored_bytes` of 0 means that there is no factor.
struct Factor {
  float value;
  size_t stored_bytes;
};

class Source {
 public:
  // `bytes` is the size in memory: whole blocks, including their factors. `packing` may be null.
  Source(int file, uint64_t offset, size_t bytes, Factor factor, int paired_rows,
         std::shared_ptr<const Packing> packing);

  size_t stored_bytes() const;

  // Adds the reads that bring the weight into `buffer`.
  void list_reads(uint8_t* buffer, std::vector<Read>& reads) const;

  // Returns where the blocks start in the buffer.
  size_t lead() const { return packing_ ? 0 : extent.lead(); }

  // Makes the blocks, once the reads have landed. With a packing, `scratch` must be as large as the buffer,
  // and bad values count as a failure of the drive.
  void complete(uint8_t* buffer, uint8_t* scratch, Pool& pool, Drive& drive) const;

  Extent extent;    // a range of a file or, if its file is kNone, of the store's memory
  int paired_rows;  // see `Location` in quant/weight.py

 private:
  size_t block_bytes() const { return sizeof factor_.value + factor_.stored_bytes; }
  void insert_factors(uint8_t* bytes) const;

  Factor factor_;
  std::shared_ptr<const Packing> packing_;  // If there is one, its tables are read in place of `extent`.
};

}  // namespace sluice
