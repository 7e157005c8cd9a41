// Repacking has two passes, so that threads can share it. The first copies the tables to scratch memory, and
// puts transposed codes in rows. The second writes the blocks over the place that the tables were read into.
#include "offload/repack.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "machine.h"

namespace sluice {
namespace {

constexpr size_t kTaskBytes = 128 << 10;
constexpr int kLineWords = kCacheLine / sizeof(uint32_t);
constexpr int kAwqRows[] = {0, 2, 4, 6, 1, 3, 5, 7};     // the row that each nibble of a word holds
constexpr int kAwqNibbles[] = {0, 4, 1, 5, 2, 6, 3, 7};  // the nibble that holds each row
constexpr float kHalfMax = 65504;
constexpr uint8_t kE4m3NegativeZero = 0x80;

constexpr char kNotFinite[] = "has a scale that is not a finite number";
constexpr char kBeyondHalf[] = "has a scale beyond float16's range";
constexpr char kNegative[] = "has a negative scale";
constexpr char kAsymmetric[] = "has zero points, though its config says that it is symmetric";
constexpr char kReordered[] = "is in activation order, though its config says otherwise";

template <class T>
T load(const void* from, size_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const uint8_t*>(from) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
uint8_t* put(uint8_t* out, T value) {
  std::memcpy(out, &value, sizeof value);
  return out + sizeof value;
}

float from_bits(uint32_t bits) { return load<float>(&bits); }

float from_half(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const float value = magnitude < 0x400    ? magnitude * 0x1p-24f
                      : magnitude < 0x7c00 ? from_bits((magnitude << 13) + (112 << 23))
                                           : std::numeric_limits<float>::infinity();
  return half & 0x8000 ? -value : value;
}

// Rounds to the nearest float16, with ties to even. The value must be within its range.
uint16_t to_half(float value) {
  const uint32_t bits = load<uint32_t>(&value), magnitude = bits & 0x7fffffff;
  const float aligned = from_bits(magnitude) + 0.5f;  // Its last bit is then worth the least subnormal.
  const uint32_t code = magnitude < 113 << 23
                            ? load<uint32_t>(&aligned) & 0x7ff
                            : (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | code);
}

// The first pass

// Exchanges the rows and the columns of 8 by 8 nibbles.
void transpose_nibbles(uint32_t (&words)[8]) {
  constexpr std::pair<int, uint32_t> kSteps[] = {{4, 0x0000ffff}, {2, 0x00ff00ff}, {1, 0x0f0f0f0f}};
  for (const auto& [distance, mask] : kSteps) {
    for (int first = 0; first < 8; ++first) {
      if (first & distance) continue;
      const uint32_t change = (words[first] >> 4 * distance ^ words[first + distance]) & mask;
      words[first + distance] ^= change;
      words[first] ^= change << 4 * distance;
    }
  }
}

// Turns GPTQ's or AWQ's codes into rows of `row_words` words. A task takes one cache line of each line.
void untranspose(const Table& table, const uint8_t* stored, size_t row_words, uint8_t* out, Pool& pool) {
  const size_t width = table.width;
  pool.run(ceil_divide(table.width, kLineWords), [=, item = table.item](int task, int) {
    const size_t begin = task * kLineWords, end = std::min(width, begin + kLineWords);
    for (size_t word = 0; word < row_words; ++word) {
      const auto store = [&](size_t row, uint32_t codes) { put(out + (row * row_words + word) * 4, codes); };
      for (size_t at = begin; at < end; ++at) {
        if (item == Item::kWords) {
          store(at, load<uint32_t>(stored, word * width + at));
          continue;
        }
        uint32_t words[8];
        for (int line = 0; line < 8; ++line)
          words[line] = load<uint32_t>(stored, (8 * word + line) * width + at);
        transpose_nibbles(words);
        for (int nibble = 0; nibble < 8; ++nibble) store(8 * at + kAwqRows[nibble], words[nibble]);
      }
    }
  });
}

bool is_in_order(const Packing& packing, const uint8_t* groups) {
  const int stride = packing.tables[kOrder].width / packing.columns;
  const int group = packing.tables[kScales].tile_columns;
  const bool unset = load<int32_t>(groups) == -1;
  for (int column = 0; column < packing.columns; ++column) {
    if (load<int32_t>(groups, column * stride) != (unset ? -1 : group ? column / group : 0)) return false;
  }
  return true;
}

// The second pass

// Reads the rows of one task.
class Rows {
 public:
  Rows(const Packing& packing, const std::array<const uint8_t*, kRoles>& data, int block_size)
      : packing(packing), block_size(block_size), blocks(packing.columns / block_size), data_(data) {}

  const uint8_t* codes(int row) const {
    return data_[kCodes] +
           (packing.tables[kCodes].first_row + size_t(row)) * packing.columns * packing.bits / 8;
  }
  const uint8_t* scale_bytes(int row) const {
    return data_[kScales] + size_t(row) * packing.tables[kScales].width;
  }
  float middle() const { return static_cast<float>(1 << (packing.bits - 1)); }

  // Returns a table's value for each block of the row. Without zero points, the middle code is zero.
  const float* values(Role role, int row) {
    const Table& table = packing.tables[role];
    const uint8_t* const data = data_[role];
    std::vector<float>& out = values_[role];
    out.resize(blocks, middle());
    if (table.extent.bytes == 0) return out.data();
    const int within = (table.first_row + row) % table.tile_rows, bits = packing.bits;
    const size_t tile = (table.first_row + row) / table.tile_rows;
    const auto fill = [&](const auto& value) {
      const int run = table.tile_columns ? table.tile_columns / block_size : blocks;
      const size_t stride = table.transposed ? table.width : 1;
      size_t at = table.transposed ? tile : tile * table.width;
      for (int block = 0; block < blocks; block += run, at += stride) {
        std::fill_n(&out[block], std::min(run, blocks - block), static_cast<float>(value(at)));
      }
    };
    const uint32_t mask = (1 << bits) - 1, raise = table.item == Item::kLoweredWords ? UINT32_MAX / mask : 0;
    switch (table.item) {
      case Item::kF32: fill([&](size_t at) { return load<float>(data, at); }); break;
      case Item::kF16: fill([&](size_t at) { return from_half(load<uint16_t>(data, at)); }); break;
      case Item::kBf16:
        fill([&](size_t at) { return from_bits(uint32_t{load<uint16_t>(data, at)} << 16); });
        break;
      case Item::kE8m0:
        fill([&](size_t at) { return data[at] ? from_bits(data[at] << 23) : 0x1p-127f; });
        break;
      case Item::kSigned: fill([&](size_t at) { return (data[at] + (1 << (bits - 1))) & 0xff; }); break;
      default: {
        const int shift = bits * (table.item == Item::kAwqWords ? kAwqNibbles[within] : within);
        fill([&](size_t at) { return (load<uint32_t>(data, at) + raise) >> shift & mask; });
      }
    }
    return out.data();
  }

  float finite(float scale) {
    if (!std::isfinite(scale)) problem = kNotFinite;
    return scale;
  }

  uint16_t half(float scale) {
    if (!(std::fabs(scale) <= kHalfMax)) problem = std::isfinite(scale) ? kBeyondHalf : kNotFinite;
    return to_half(scale);
  }

  void require_symmetry(int row) {
    if (packing.tables[kSecond].extent.bytes == 0) return;
    const float* zeros = values(kSecond, row);
    if (std::count(zeros, zeros + blocks, middle()) < blocks) problem = kAsymmetric;
  }

  const Packing& packing;
  const int block_size, blocks;
  const char* problem = nullptr;

 private:
  const std::array<const uint8_t*, kRoles> data_;
  std::vector<float> values_[kRoles];
};

// Moves `kRun` bytes of 4-bit codes so that byte j has code j low and code j + kRun high.
template <int kRun>
uint8_t* put_nibbles(uint8_t* out, const uint8_t*& codes) {
  const auto widen = [](uint64_t nibbles) {
    nibbles = (nibbles | nibbles << 16) & 0x0000ffff0000ffff;
    nibbles = (nibbles | nibbles << 8) & 0x00ff00ff00ff00ff;
    return (nibbles | nibbles << 4) & 0x0f0f0f0f0f0f0f0f;
  };
  for (int word = 0; word < kRun / 8; ++word) {
    out = put(out, widen(load<uint32_t>(codes, word)) | widen(load<uint32_t>(codes + kRun / 2, word)) << 4);
  }
  codes += kRun;
  return out;
}

void fp8(Rows& rows, int row, uint8_t* out) {
  const uint8_t* codes = rows.codes(row);
  const float* scales = rows.values(kScales, row);
  for (int block = 0; block < rows.blocks; ++block) {
    out = put(put(out, rows.finite(scales[block])), load<std::array<uint8_t, 64>>(codes, block));
  }
}

void mxfp4(Rows& rows, int row, uint8_t* out) {
  const uint8_t *codes = rows.codes(row), *scales = rows.scale_bytes(row);
  for (int block = 0; block < rows.blocks; ++block) out = put_nibbles<16>(put(out, scales[block]), codes);
}

void nvfp4(Rows& rows, int row, uint8_t* out) {
  const uint8_t *codes = rows.codes(row), *scales = rows.scale_bytes(row);
  const int doubled = rows.packing.tables[kScales].tile_columns == 32;
  const float second = *rows.values(kSecond, row);
  const float factor = rows.finite(rows.packing.divides ? 1 / second : second);
  for (int block = 0, group = 0; block < rows.blocks; ++block) {
    out = put(out, factor);
    for (int part = 0; part < rows.block_size / 64; ++part) {
      for (int index = 0; index < 4; ++index) {
        if ((*out++ = scales[group++ >> doubled]) > kE4m3NegativeZero) rows.problem = kNegative;
      }
      for (int index = 0; index < 4; ++index) out = put_nibbles<8>(out, codes);
    }
  }
}

void int4(Rows& rows, int row, uint8_t* out) {
  const uint8_t* codes = rows.codes(row);
  const float *scales = rows.values(kScales, row), *zeros = rows.values(kSecond, row);
  for (int block = 0; block < rows.blocks; ++block) {
    out = put(put(out, rows.half(scales[block])), to_half(zeros[block]));
    out = put_nibbles<32>(put_nibbles<32>(out, codes), codes);
  }
}

void q4_0(Rows& rows, int row, uint8_t* out) {
  const uint8_t* codes = rows.codes(row);
  const float* scales = rows.values(kScales, row);
  rows.require_symmetry(row);
  for (int block = 0; block < rows.blocks; ++block)
    out = put_nibbles<16>(put(out, rows.half(scales[block])), codes);
}

void q4_1(Rows& rows, int row, uint8_t* out) {
  const uint8_t* codes = rows.codes(row);
  const float *scales = rows.values(kScales, row), *zeros = rows.values(kSecond, row);
  for (int block = 0; block < rows.blocks; ++block) {
    out = put(put(out, rows.half(scales[block])), rows.half(-scales[block] * zeros[block]));
    out = put_nibbles<16>(out, codes);
  }
}

void q8_0(Rows& rows, int row, uint8_t* out) {
  const uint8_t* codes = rows.codes(row);
  const float* scales = rows.values(kScales, row);
  const uint64_t signs = rows.packing.tables[kCodes].item == Item::kSigned ? 0 : 0x8080808080808080;
  rows.require_symmetry(row);
  for (int block = 0; block < rows.blocks; ++block) {
    out = put(out, rows.half(scales[block]));
    for (int word = 0; word < 4; ++word) out = put(out, load<uint64_t>(codes, 4 * block + word) ^ signs);
  }
}

}  // namespace

struct BlockFormat {
  const char* name;
  int bits, block_size;
  size_t block_bytes;
  void (*write_row)(Rows& rows, int row, uint8_t* out);
};

constexpr BlockFormat kBlockFormats[] = {{"FP8", 8, 64, 68, fp8},        {"MXFP4", 4, 32, 17, mxfp4},
                                         {"NVFP4_64", 4, 64, 40, nvfp4}, {"NVFP4_256", 4, 256, 148, nvfp4},
                                         {"INT4", 4, 128, 68, int4},     {"Q4_0", 4, 32, 18, q4_0},
                                         {"Q4_1", 4, 32, 20, q4_1},      {"Q8_0", 8, 32, 34, q8_0}};

Packing::Packing(const std::string& name, size_t bytes, int bits, int columns, bool divides,
                 const std::array<Table, kRoles>& tables)
    : tables(tables), bits(bits), columns(columns), divides(divides) {
  format = std::find_if(std::begin(kBlockFormats), std::end(kBlockFormats),
                        [&](const BlockFormat& each) { return name == each.name && bits == each.bits; });
  if (format == std::end(kBlockFormats)) throw std::invalid_argument(name + " is not made of such codes");
  rows = static_cast<int>(bytes / (columns / format->block_size * format->block_bytes));
}

const char* Packing::repack(const std::array<const uint8_t*, kRoles>& stored, uint8_t* scratch, uint8_t* out,
                            Pool& pool) const {
  if (tables[kOrder].extent.bytes && !is_in_order(*this, stored[kOrder])) return kReordered;
  std::array<const uint8_t*, kRoles> data{};
  for (const Role role : {kCodes, kScales, kSecond}) {
    if (role == kCodes && tables[role].transposed) {
      untranspose(tables[role], stored[role], columns * bits / 32, scratch, pool);
    } else {
      copy(scratch, stored[role], tables[role].extent.bytes, pool);
    }
    data[role] = scratch;
    scratch += tables[role].extent.bytes;
  }

  const size_t row_bytes = columns / format->block_size * format->block_bytes;
  const int task_rows = static_cast<int>(ceil_divide(kTaskBytes, row_bytes));
  std::atomic<const char*> problem{nullptr};
  pool.run(ceil_divide(rows, task_rows), [&](int task, int) {
    Rows own(*this, data, format->block_size);
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
      format->write_row(own, row, out + row * row_bytes);
    }
    if (own.problem) problem = own.problem;
  });
  return problem;
}

void copy(uint8_t* target, const uint8_t* source, size_t count, Pool& pool) {
  if (count == 0) return;
  pool.run(static_cast<int>(ceil_divide(count, kTaskBytes)), [&](int task, int) {
    const size_t at = task * kTaskBytes;
    std::memcpy(target + at, source + at, std::min(kTaskBytes, count - at));
  });
}

}  // namespace sluice
