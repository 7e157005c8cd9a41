// The panel path of the quantized matmul on ARM's i8mm, which multiplies two tokens by two rows at once.
//
// The integers are exact and are scaled as in `add_group`, so results are bit-identical without i8mm.
#pragma once

#include "kernels/quantized_matmul.h"

namespace sluice::SLUICE_ISA {

// In these panels an even word holds eight codes of a strip's first two rows, and the next word its last
// two's.
template <class Group>
struct I8mmPanels {
  using Panel = typename GroupPanels<Group>::Panel;

  template <int Tokens>
  static SLUICE_NOINLINE void multiply_tile(const Panel& panel, int columns, const ByteBlock* x, int stride,
                                            bool resume, Lookahead& lookahead, float* result) {
    constexpr int kGroupsPerBlock = GroupPanels<Group>::kGroupsPerBlock;
    Sums<kPanelStrips, Tokens> sums(result, resume);
    for (int block = 0; block < columns / kBlockColumns; ++block) {
      lookahead.step();
      SLUICE_KEEP_LOOP
      for (int half = 0; half < kGroupsPerBlock; ++half) {
        add_groups(panel[block * kGroupsPerBlock + half], x + block * stride, half, sums);
      }
    }
    sums.save(result);
  }

 private:
  template <int Tokens>
  static SLUICE_INLINE void add_groups(const Group* groups, const ByteBlock* x, int half,
                                       Sums<kPanelStrips, Tokens>& sums) {
    constexpr int kPairs = ceil_divide(Tokens, 2);
    Ints dots[kPairs][kPanelStrips][2] = {};
    SLUICE_UNROLL
    for (int word = 0; word < Group::kWords; word += 2) {
      SLUICE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const int at = half * Group::kSize + word / 4 * sizeof(Ints);
        const Ints a = load_ints(x[2 * pair].codes + at);
        const Ints b = load_ints(x[lesser(2 * pair + 1, Tokens - 1)].codes + at);
        const Ints tokens = word % 4 ? last_pairs(a, b) : first_pairs(a, b);
        SLUICE_UNROLL
        for (int i = 0; i < 2 * kPanelStrips; ++i) {
          Ints& dot = dots[pair][i / 2][i % 2];
          dot = dot_add_pairs(dot, tokens, groups[i / 2].codes[word + i % 2]);
        }
      }
    }
    add_dots(groups, x, half, sums, [&](int token, int strip) SLUICE_INLINE_LAMBDA {
      const Ints(&rows)[2] = dots[token / 2][strip];
      return token % 2 ? last_pairs(rows[0], rows[1]) : first_pairs(rows[0], rows[1]);
    });
  }
};

template <class Format>
struct I8mmMatmul : QuantizedMatmul<Format> {
  using Group = typename Format::Group;
  using Panel = typename I8mmPanels<Group>::Panel;

  template <class Weights>
  static void unpack(Weights weights, int columns, Panel& panel, int strip) {
    QuantizedMatmul<Format>::unpack(weights, columns, panel, strip);
    for (int index = 0; index < columns / Group::kSize; ++index) {
      Ints* codes = panel[index][strip].codes;
      SLUICE_UNROLL
      for (int word = 0; word < Group::kWords; word += 2) {
        const Ints first = codes[word], second = codes[word + 1];
        codes[word] = zip_first(first, second);
        codes[word + 1] = zip_last(first, second);
      }
    }
  }

  template <int Tokens>
  static constexpr auto multiply_tile = I8mmPanels<Group>::template multiply_tile<Tokens>;
};

}  // namespace sluice::SLUICE_ISA
