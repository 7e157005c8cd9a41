// The matmul of quantized weights and int8 activations.
//
// Each lane is a matrix row, so scales are whole vectors and nothing is summed across lanes. Four activations
// at a time are broadcast against four codes of every row. The GEMV path (`stream`) and the panel path share
// `add_group`, so their results are bit-identical.
#pragma once

#include "kernels/activations.h"
#include "kernels/formats/groups.h"
#include "kernels/row_block.h"

namespace sluice::SLUICE_ISA {

// Returns how many words of codes a partial dot product can accumulate without overflowing.
template <class Group>
constexpr int words_per_partial() {
  const int largest_code = Group::kSigned ? 128 : (1 << Group::kBits) - 1;
  return kDotIsNarrow ? lesser(Group::kWords, INT16_MAX / (2 * largest_code * kLargestByte)) : Group::kWords;
}

// Scales the integer dot products and adds them to the sums. This is the last stage of `add_group`.
template <class Group, int Strips, int Tokens, class Dots>
SLUICE_INLINE void add_dots(const Group* groups, const ByteBlock* x, int half, Sums<Strips, Tokens>& sums,
                            const Dots& dots) {
  SLUICE_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    const Floats scale = splat(x[token].scale);
    Floats total = splat(Group::kSize == kBlockColumns ? x[token].sum : x[token].half_sums[half]);
    if constexpr (Group::kZero && Strips > 1) SLUICE_COMPUTE_NOW(total);  // avoids a register broadcast
    SLUICE_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      Floats dot = to_floats(dots(token, strip));
      dot = Group::kZero ? multiply_add(dot, scale, multiply(total, splat(-Group::kZero)))
                         : multiply(dot, scale);
      Floats& sum = sums.at[token][strip];
      sum = multiply_add(dot, groups[strip].scale, sum);
      if constexpr (Group::kHasOffset) sum = multiply_add(total, groups[strip].offset, sum);
    }
  }
}

// Adds `groups[strip]` times each token's block to the sums. For groups of 16, `half` picks the block's half.
template <class Group, int Strips, int Tokens>
SLUICE_INLINE void add_group(const Group* groups, const ByteBlock* x, int half, Sums<Strips, Tokens>& sums) {
  constexpr int kRun = words_per_partial<Group>();
  Ints partial[Tokens][Strips], dots[Tokens][Strips];
  SLUICE_UNROLL
  for (int word = 0; word < Group::kWords; ++word) {
    SLUICE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const auto four = word_of(x[token].codes + half * Group::kSize, word);
      SLUICE_UNROLL
      for (int strip = 0; strip < Strips; ++strip) {
        Ints &run = partial[token][strip], &dot = dots[token][strip];
        run = dot_add<Group::kSigned>(word % kRun ? run : splat_int(0), groups[strip].codes[word], four);
        if ((word + 1) % kRun == 0 || word + 1 == Group::kWords) {
          dot = word < kRun ? widen_dot(run) : add(dot, widen_dot(run));
        }
      }
    }
  }
  add_dots(groups, x, half, sums,
           [&](int token, int strip) SLUICE_INLINE_LAMBDA { return dots[token][strip]; });
}

// The part of the matmul that formats with the same group type share.
template <class Group>
struct GroupPanels {
  static constexpr bool kQuantized = true, kUsesAmx = false;
  static constexpr int kPanelColumns = 512;
  static constexpr int kGroupsPerBlock = kBlockColumns / Group::kSize;
  using Block = ByteBlock;
  using Panel = Group[kPanelColumns / Group::kSize][kPanelStrips];

  // With sixteen registers a tile takes two passes of half its tokens. That loads less than a pass for each
  // strip.
  template <int Tokens>
  static SLUICE_INLINE void multiply_tile(const Panel& panel, int columns, const ByteBlock* x, int stride,
                                          bool resume, Lookahead& lookahead, float* result) {
    constexpr int kMost = kRegisters > 4 * kTileTokens ? kTileTokens : kTileTokens / 2;
    constexpr int kFirst = Tokens > kMost ? ceil_divide(Tokens, 2) : Tokens;
    multiply_tokens<kFirst>(panel, columns, x, stride, resume, &lookahead, result);
    if constexpr (kFirst < Tokens) {
      multiply_tokens<Tokens - kFirst>(panel, columns, x + kFirst, stride, resume, nullptr,
                                       result + kFirst * kBlockRows);
    }
  }

  template <int Tokens>
  static SLUICE_NOINLINE void multiply_tokens(const Panel& panel, int columns, const ByteBlock* x, int stride,
                                              bool resume, Lookahead* lookahead, float* result) {
    Sums<kPanelStrips, Tokens> sums(result, resume);
    for (int block = 0; block < columns / kBlockColumns; ++block) {
      if (lookahead) lookahead->step();
      SLUICE_KEEP_LOOP
      for (int half = 0; half < kGroupsPerBlock; ++half) {
        add_group(panel[block * kGroupsPerBlock + half], x + block * stride, half, sums);
      }
    }
    sums.save(result);
  }

  static void read_lane(const Panel& panel, int lane, int columns, float* out) {
    for (int index = 0; index < columns / Group::kSize; ++index) {
      const Group& group = panel[index][0];
      float offset = 0;
      if constexpr (Group::kHasOffset) offset = lane_of(group.offset, lane);
      const float scale = lane_of(group.scale, lane);
      for (int i = 0; i < Group::kSize; ++i) {
        const uint8_t byte = reinterpret_cast<const uint8_t*>(&group.codes[i / 4])[4 * lane + i % 4];
        const int code = Group::kSigned && !kSignedCodeBias ? static_cast<int8_t>(byte) : byte;
        *out++ = scale * static_cast<float>(code - Group::kZero) + offset;
      }
    }
  }
};

template <class WeightFormat>
struct QuantizedMatmul : GroupPanels<typename WeightFormat::Group> {
  using Format = WeightFormat;
  using Group = typename Format::Group;
  using Panels = GroupPanels<Group>;
  static constexpr int kGroups = Format::kSize / Group::kSize;  // groups per quantization block
  static constexpr int kStepBytes = strip_bytes<Format>(Format::kSize);

  template <class Weights>
  static SLUICE_NOINLINE void unpack(Weights weights, int columns, typename Panels::Panel& panel, int strip) {
    for (int block = 0; block < columns / Format::kSize; ++block, weights.advance()) {
      Format::decode(weights.blocks(), [&](int index, const Group& group) SLUICE_INLINE_LAMBDA {
        panel[block * kGroups + index][strip] = group;
      });
    }
  }

  template <int Tokens, class Weights>
  static SLUICE_NOINLINE void stream(Weights weights, int columns, const ByteBlock* x, float* result) {
    constexpr int kGroupBytes = ceil_divide(kStepBytes, kGroups);
    Sums<1, Tokens> sums(result, false);
    for (int column = 0; column < columns; column += Format::kSize, weights.advance()) {
      Format::decode(weights.blocks(), [&](unsigned index, const Group& group) SLUICE_INLINE_LAMBDA {
        weights.prefetch(index * kGroupBytes, kGroupBytes);
        add_group(&group, x + index / Panels::kGroupsPerBlock * Tokens, index % Panels::kGroupsPerBlock,
                  sums);
        SLUICE_COMPUTE_NOW(sums.at[0][0]);  // keeps the block's prefetches from all coming first
      });
      x += Format::kSize / kBlockColumns * Tokens;
    }
    sums.save(result);
  }
};

}  // namespace sluice::SLUICE_ISA
