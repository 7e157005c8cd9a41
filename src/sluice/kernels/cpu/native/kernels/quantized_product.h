// Quantized weights times 8-bit activations.
//
// A lane is a row of the matrix, so scales are whole vectors and nothing is summed across lanes. Four
// activations at a time are broadcast against four codes of every row. Streams and panels share
// `add_group`, and so give the same bits.
#pragma once

#include "kernels/activations.h"
#include "kernels/band.h"
#include "kernels/formats.h"

namespace sluice::SLUICE_ISA {

// How many words of codes a partial dot product can take without overflowing.
template <class Group>
constexpr int words_per_partial() {
  const int largest_code = Group::kSigned ? 128 : (1 << Group::kBits) - 1;
  return kDotIsNarrow ? lesser(Group::kWords, INT16_MAX / (2 * largest_code * kLargestByte)) : Group::kWords;
}

// Adds `groups[v]` times each token's block to the sums. A group of 16 is half number `half` of the block.
template <class Group, int Vectors, int Tokens>
SLUICE_INLINE void add_group(const Group* groups, const ByteBlock* x, int half, Sums<Vectors, Tokens>& sums) {
  constexpr int kRun = words_per_partial<Group>();
  Ints partial[Tokens][Vectors], dots[Tokens][Vectors];
  SLUICE_UNROLL
  for (int word = 0; word < Group::kWords; ++word) {
    SLUICE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      uint32_t four;
      std::memcpy(&four, x[token].codes + half * Group::kSize + 4 * word, sizeof four);
      SLUICE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Ints &run = partial[token][v], &dot = dots[token][v];
        run = dot_add<Group::kSigned>(word % kRun ? run : splat_int(0), groups[v].codes[word], splat_int(four));
        if ((word + 1) % kRun == 0 || word + 1 == Group::kWords) {
          dot = word < kRun ? widen_dot(run) : add(dot, widen_dot(run));
        }
      }
    }
  }
  SLUICE_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    const Floats scale = splat(x[token].scale);
    const Floats total = splat(Group::kSize == kBlockColumns ? x[token].sum : x[token].half_sums[half]);
    SLUICE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Floats dot = to_floats(dots[token][v]);
      dot = Group::kZero ? multiply_add(dot, scale, multiply(total, splat(-Group::kZero))) : multiply(dot, scale);
      Floats& sum = sums.at[token][v];
      sum = multiply_add(dot, groups[v].scale, sum);
      if constexpr (Group::kHasOffset) sum = multiply_add(total, groups[v].offset, sum);
    }
  }
}

// The part of a product that formats with the same kind of group share.
template <class Group>
struct GroupPanels {
  static constexpr int kPanelColumns = 512;
  static constexpr int kGroupsPerBlock = kBlockColumns / Group::kSize;
  using Block = ByteBlock;
  using Panel = Group[kPanelColumns / Group::kSize][kPanelVectors];

  template <int Tokens>
  static SLUICE_NOINLINE void multiply_tile(const Panel& panel, int blocks, const ByteBlock* x, bool resume,
                                            float* result) {
    constexpr int kVectors = kRegisters > 2 * kPanelVectors * kTileTokens ? kPanelVectors : 1;
    for (int v = 0; v < kPanelVectors; v += kVectors) {
      Sums<kVectors, Tokens> sums(result + v * kLanes, resume);
      for (int group = 0; group < blocks * kGroupsPerBlock; ++group) {
        add_group(panel[group] + v, x + group / kGroupsPerBlock * Tokens, group % kGroupsPerBlock, sums);
      }
      sums.save(result + v * kLanes);
    }
  }
};

template <class Format>
struct QuantizedProduct : GroupPanels<typename Format::Group> {
  using Group = typename Format::Group;
  using Panels = GroupPanels<Group>;
  static constexpr bool kQuantized = true;
  static constexpr int kGroups = Format::kSize / Group::kSize;  // in a block of the format

  static constexpr size_t bytes(int columns) { return size_t{Format::kBytes} * (columns / Format::kSize); }

  static SLUICE_NOINLINE void unpack(const uint8_t* weights, size_t row_bytes, int columns,
                                     typename Panels::Panel& panel) {
    for (int v = 0; v < kPanelVectors; ++v) {
      Blocks blocks{weights + v * kLanes * row_bytes, row_bytes};
      for (int block = 0; block < columns / Format::kSize; ++block, blocks.first += Format::kBytes) {
        Format::decode(blocks, [&](int index, const Group& group) SLUICE_INLINE_LAMBDA {
          panel[block * kGroups + index][v] = group;
        });
      }
    }
  }

  // Reading kLanes rows side by side would defeat the hardware's prefetcher. So while they are multiplied,
  // the next kLanes rows, which are one run of memory, are prefetched in order at the same pace.
  template <int Tokens>
  static SLUICE_NOINLINE void stream(const Band& band) {
    constexpr int kGroupBytes = ceil_divide(kLanes * Format::kBytes, kGroups);
    for (int row = 0; row < band.rows; row += kLanes) {
      Blocks blocks{band.weights + row * band.row_bytes, band.row_bytes};
      const uint8_t* ahead = blocks.first + kLanes * band.row_bytes;
      const auto* x = static_cast<const ByteBlock*>(band.activations);
      Sums<1, Tokens> sums(band.result, false);
      for (int column = 0; column < band.columns; column += Format::kSize) {
        Format::decode(blocks, [&](int index, const Group& group) SLUICE_INLINE_LAMBDA {
          prefetch_bytes(ahead + index * kGroupBytes, kGroupBytes);
          add_group(&group, x + index / Panels::kGroupsPerBlock * Tokens, index % Panels::kGroupsPerBlock, sums);
        });
        blocks.first += Format::kBytes;
        ahead += kLanes * Format::kBytes;
        x += Format::kSize / kBlockColumns * Tokens;
      }
      sums.save(band.result + row);
    }
  }

  // Every lane decodes the one row, and the first lane is kept.
  static void decode_row(const uint8_t* row, int columns, float* out) {
    typename Panels::Panel panel;
    for (int column = 0; column < columns; column += Panels::kPanelColumns) {
      const int count = lesser(Panels::kPanelColumns, columns - column);
      unpack(row + bytes(column), 0, count, panel);
      for (int index = 0; index < count / Group::kSize; ++index) {
        const Group& group = panel[index][0];
        float scale, offset = 0;
        store_first(&scale, 1, group.scale);
        if constexpr (Group::kHasOffset) store_first(&offset, 1, group.offset);
        for (int i = 0; i < Group::kSize; ++i) {
          const uint8_t byte = reinterpret_cast<const uint8_t*>(&group.codes[i / 4])[i % 4];
          const int code = Group::kSigned && !kSignedCodeBias ? static_cast<int8_t>(byte) : byte;
          *out++ = scale * static_cast<float>(code - Group::kZero) + offset;
        }
      }
    }
  }
};

}  // namespace sluice::SLUICE_ISA
