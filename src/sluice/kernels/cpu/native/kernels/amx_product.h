// Quantized weights times a whole run of tokens, with the integer dot products on AMX.
//
// A panel's groups are already laid out as AMX wants them. Each has its own scales, so its dot products pass
// through memory to the vector unit. The two units barely overlap, so they take turns of kTurnGroups groups.
// The integers are exact and the scaling is `add_group`'s, so the results have the same bits as without AMX.
#pragma once

#include "kernels/quantized_product.h"
#include SLUICE_AMX_HEADER

namespace sluice::SLUICE_ISA {

template <class Group>
class AmxPanels {
 public:
  static constexpr int kLeastTokens = 3 * kStoredTokens;  // in a band, below which AMX gains nothing

  static void prepare() { shape_tiles(kShapes); }

  static SLUICE_NOINLINE void multiply_run(const typename GroupPanels<Group>::Panel& panel, int columns,
                                           const ByteBlock* x, bool resume, Lookahead& lookahead,
                                           float* result) {
    Sums<kPanelStrips, kStoredTokens> sums(result, resume);
    Dots dots[kTurnGroups];
    for (int first = 0; first < columns / kBlockColumns; first += kTurnGroups) {
      const int count = lesser(kTurnGroups, columns / kBlockColumns - first);
      const ByteBlock* blocks = x + first * kStoredTokens;
      for (int i = 0; i <= count; i += 2) {  // a group's tiles are stored while the next one's are computed
        if (i < count) start<0>(panel[first + i], blocks[i * kStoredTokens]);
        if (i > 0) finish<1>(dots[i - 1]);
        if (i + 1 < count) start<1>(panel[first + i + 1], blocks[(i + 1) * kStoredTokens]);
        if (i < count) finish<0>(dots[i]);
      }
      SLUICE_KEEP_LOOP
      for (int i = 0; i < count; ++i) {
        lookahead.step(kStoredTokens / kTileTokens);
        add_dots(panel[first + i], blocks + i * kStoredTokens, 0, sums,
                 [&](int token, int strip) SLUICE_INLINE_LAMBDA { return dots[i][strip][token]; });
      }
    }
    sums.save(result);
  }

 private:
  using Dots = Ints[kPanelStrips][kStoredTokens];
  static constexpr int kTurnGroups = 8;

  // The tile registers: the tokens of an even and an odd group, their dots with each strip, and the strips.
  static constexpr int kTokensAt = 0, kDotsAt = 2, kCodesAt = 6, kTiles = 8;
  static constexpr TileShapes kShapes = [] {
    TileShapes shapes;
    for (int tile = 0; tile < kTiles; ++tile) {
      shapes.rows[tile] = tile < kCodesAt ? kStoredTokens : Group::kWords;
      shapes.row_bytes[tile] = tile < kDotsAt ? kBlockColumns : sizeof(Ints);
    }
    return shapes;
  }();

  template <int Odd>
  static SLUICE_INLINE void start(const Group* strips, const ByteBlock& first) {
    load_tile<kTokensAt + Odd>(first.codes, sizeof first);
    start_strip<Odd, 0>(strips[0]);
    start_strip<Odd, 1>(strips[1]);
  }

  template <int Odd, int Strip>
  static SLUICE_INLINE void start_strip(const Group& group) {
    constexpr int kDots = kDotsAt + kPanelStrips * Odd + Strip;
    load_tile<kCodesAt + Strip>(group.codes, sizeof(Ints));
    clear_tile<kDots>();
    dot_add_tiles<kDots, kTokensAt + Odd, kCodesAt + Strip>();
  }

  template <int Odd>
  static SLUICE_INLINE void finish(Dots& dots) {
    store_tile<kDotsAt + kPanelStrips * Odd>(dots[0], sizeof(Ints));
    store_tile<kDotsAt + kPanelStrips * Odd + 1>(dots[1], sizeof(Ints));
  }
};

// Groups of 16 have twice the scaling for their arithmetic, and are quicker without AMX.
template <class Format>
struct AmxProduct : QuantizedProduct<Format> {
  static constexpr bool kUsesAmx = Format::Group::kSize == kBlockColumns;
  using Amx = AmxPanels<typename Format::Group>;
};

}  // namespace sluice::SLUICE_ISA
