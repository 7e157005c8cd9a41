// Brings a warp its pairs of strips from stacks, several pairs ahead of their use.
//
// A decoder reads a file's blocks a few bytes at a time, and a warp that does so in VRAM has little in flight.
// So whole strips are first copied to a ring in shared memory, of which each warp has its own.
//
//   STAGES      the pairs in a ring, or 0 to decode straight from VRAM
//   ROW_PITCH   the bytes that a row of a strip has there, which include room for a misaligned start
#pragma once
#include "stack.cuh"

constexpr int COPY_BYTES = sizeof(uint4);

class StripRing {
  static constexpr int STAGE_BYTES = 2 * STRIP_ROWS * ROW_PITCH;
  u8* rows = static_cast<u8*>(dynamic_shared()) + warp_index() * STAGES * STAGE_BYTES +
             lane_index() / ROW_LANES * ROW_PITCH;
  int filled = 0, used = 0;  // byte offsets of stages

  static DEVICE int after(int stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }

  template <class Format>
  static DEVICE void copy(const StackRow<Format>& row, int strip, u8* target) {
    constexpr int MOST = Format::FILE_BYTES + COPY_BYTES - 1;
    static_assert(MOST <= ROW_PITCH, "experts.py must leave room for every format");
    const int offset = strip * Format::FILE_BYTES, skew = reinterpret_cast<u64>(row.bytes + offset) % COPY_BYTES;
    const int end = skew + (RAGGED ? min(Format::FILE_BYTES, row.size - offset) : Format::FILE_BYTES);
#pragma unroll
    for (int first = 0; first < MOST; first += ROW_LANES * COPY_BYTES)
      if (const int own = first + own_chunk() * COPY_BYTES; own < end)
        copy_async(target + own, row.bytes + offset - skew + own);
  }

  template <class Format>
  static DEVICE Format gather(const StackRow<Format>& row, int strip, const u8* staged) {
    if constexpr (STAGES == 0) return row.gather(strip);
    const int skew = reinterpret_cast<u64>(row.bytes + strip * Format::FILE_BYTES) % COPY_BYTES;
    return row.gather(strip, staged + skew);
  }

 public:
  // Starts to copy a pair into the current stage.
  template <class Upper, class Lower>
  DEVICE void fetch(const StackRow<Upper>& upper, const StackRow<Lower>& lower, int strip) {
    if constexpr (STAGES > 0) {
      copy(upper, strip, rows + filled);
      copy(lower, strip, rows + filled + STRIP_ROWS * ROW_PITCH);
    }
  }

  // Ends a stage, whether or not it got a pair. STAGES stages must end before the first `arrive`, and one more
  // before each later one.
  DEVICE void commit() {
    if constexpr (STAGES > 0) commit_copies(), filled = after(filled);
  }

  // Waits for the oldest stage, which `take` then reads. The whole warp must call these.
  DEVICE void arrive() {
    if constexpr (STAGES > 0) await_copies<STAGES - 1>(), __syncwarp();
  }

  template <class Upper, class Lower>
  DEVICE void take(const StackRow<Upper>& upper, const StackRow<Lower>& lower, int strip, Upper& upper_share,
                   Lower& lower_share) const {
    upper_share = gather(upper, strip, rows + used);
    lower_share = gather(lower, strip, rows + used + STRIP_ROWS * ROW_PITCH);
  }

  // Frees the oldest stage for the next `fetch`.
  DEVICE void release() {
    if constexpr (STAGES > 0) __syncwarp(), used = after(used);
  }
};
