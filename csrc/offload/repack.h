// Makes quantization blocks of tensors that keep codes and scales apart, as quantized safetensors do.
//
// The blocks are, byte for byte, those of checkpoint/quantized/blocks.py, and the same values are refused.
#pragma once

#include <array>
#include <string>

#include "disk/reader.h"
#include "pool.h"

namespace sluice {

// Mirrors `Item` in quant/packing.py.
enum class Item { kBytes, kSigned, kWords, kLoweredWords, kAwqWords, kF32, kF16, kBf16, kE8m0 };

// The part of a `Table` of quant/packing.py that some rows need. An absent table has no bytes.
struct Table {
  Extent extent{};
  Item item{};
  int first_row = 0;  // the first wanted row, counted from the start of the extent
  int width = 0, tile_rows = 1, tile_columns = 0;
  bool transposed = false;
};

enum Role { kCodes, kScales, kSecond, kOrder, kRoles };

struct BlockFormat;

class Packing {
 public:
  // `bytes` is the size of the blocks. Throws std::invalid_argument for a format that it cannot make.
  Packing(const std::string& format, size_t bytes, int bits, int columns, bool divides,
          const std::array<Table, kRoles>& tables);

  // Makes the blocks at `out`, which may overlap the `stored` tables. `scratch` has room for all the tables.
  // Returns what is wrong with their values, worded to follow a tensor's name, or null.
  const char* repack(const std::array<const uint8_t*, kRoles>& stored, uint8_t* scratch, uint8_t* out,
                     Pool& pool) const;

  std::array<Table, kRoles> tables;
  const BlockFormat* format;
  int bits, rows, columns;
  bool divides;
};

// Copies on all threads.
void copy(uint8_t* target, const uint8_t* source, size_t count, Pool& pool);

}  // namespace sluice
