// Finds where top-k and top-p cut a row of logits, without sorting.
//
// A token's distance is (best logit - logit) / temperature, and its bits order as integers. A histogram of
// distances shows which bin holds a cutoff, and finer histograms of that bin narrow it down to one token.
// Counts and masses are integers, so the order in which threads add them cannot matter.
#pragma once
#include "common.cuh"

constexpr int ROW_THREADS = 512, ROW_WARPS = ROW_THREADS / WARP;
constexpr int SEGMENT = 128, LANE_LOGITS = SEGMENT / WARP;
constexpr float MASS_UNIT = 0x1p40f;  // the mass of the best token
constexpr u32 FARTHEST = 0x41ffffff;  // Beyond 32, a token has no mass and no noise lets it win.

// A coarse bin is 1/128 of a power of two, except that the first reaches down to 0.
constexpr int COARSE_BINS = 2048, COARSE_SHIFT = 16;
constexpr u32 COARSE_START = FARTHEST + 1 - (COARSE_BINS << COARSE_SHIFT);
constexpr int FINE_BINS = ROW_THREADS;
constexpr int LIST_CAPACITY = 8192;
constexpr u32 COUNTLESS = ~0u;

// One row of logits, with the peak (the largest logit) of each segment.
struct Row {
  const float *logits, *peaks;
  int vocabulary;
  float best, coldness;  // `coldness` is the inverse of the temperature

  DEVICE int segments() const { return ceil_div(vocabulary, SEGMENT); }
  DEVICE u32 distance(float logit) const { return __float_as_uint(fabsf(best - logit) * coldness); }
  static DEVICE int token(int segment, int index) { return segment * SEGMENT + index * WARP + lane_index(); }

  DEVICE void load(int segment, float (&values)[LANE_LOGITS]) const {
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++)
      values[i] = token(segment, i) < vocabulary ? logits[token(segment, i)] : -infinity();
  }

  // Calls `visit(distance, token)` for the tokens from `low` to `high` in the `wanted` segments. The whole
  // block must call it. A warp loads IN_FLIGHT segments at once.
  template <int IN_FLIGHT, class Wanted, class Visit>
  DEVICE void each(u32 low, u32 high, Wanted wanted, Visit visit) const {
    // Frequent tokens have low ids, so neighbouring segments go to different warps.
    for (int first = warp_index(); first < segments(); first += ROW_THREADS) {
      const int probed = first + lane_index() * ROW_WARPS;
      u32 live =
          __ballot_sync(ALL_LANES, probed < segments() && distance(peaks[probed]) <= high && wanted(probed));
      while (live) {
        int taken[IN_FLIGHT];
        float values[IN_FLIGHT][LANE_LOGITS];
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++, live &= live - 1)
          load(taken[j] = live ? first + (__ffs(live) - 1) * ROW_WARPS : segments(), values[j]);
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++)
#pragma unroll
          for (int i = 0; i < LANE_LOGITS; i++)
            if (const u32 own = distance(values[j][i]); own - low <= high - low)
              visit(own, token(taken[j], i));
      }
    }
  }
};

struct Tally {
  u32 count;
  u64 mass;

  DEVICE Tally operator+(Tally other) const { return {count + other.count, mass + other.mass}; }
  DEVICE bool reaches(Tally goal) const { return count >= goal.count || mass >= goal.mass; }
};

template <int BINS>
struct Histogram {
  u64 masses[BINS];
  u32 counts[BINS];

  DEVICE Tally operator[](int bin) const { return {counts[bin], masses[bin]}; }

  DEVICE void clear(int first_bin, int stride) {
    for (int bin = first_bin; bin < BINS; bin += stride) counts[bin] = 0, masses[bin] = 0;
  }

  // Shared memory has no 64-bit atomic addition, so the carry is passed on by hand.
  DEVICE void add(int bin, u32 distance) {
    const u64 mass = u64(expf(-__uint_as_float(distance)) * MASS_UNIT);
    u32* words = reinterpret_cast<u32*>(masses + bin);
    const u32 low = mass, high = u32(mass >> 32) + (atomicAdd(words, low) > ~low);
    if (high) atomicAdd(words + 1, high);
    atomicAdd(counts + bin, 1u);
  }
};

using CoarseHistogram = Histogram<COARSE_BINS>;

DEVICE int coarse_bin(u32 distance) { return (max(distance, COARSE_START) - COARSE_START) >> COARSE_SHIFT; }

// The distances from `low` to `high`, with the tally of their tokens and that of all nearer ones.
struct Band {
  u32 low, high;
  Tally nearer, own;
};

// Returns the part of `band` in which the running tally reaches `goal`, or if it never does, an empty part at
// its end. Bin b starts at `start + (b << shift)`. The whole block must call it.
template <int BINS>
DEVICE Band band_of_goal(const Histogram<BINS>& histogram, u32 start, int shift, Band band, Tally goal) {
  constexpr int OWN_BINS = BINS / ROW_THREADS;
  __shared__ Tally of_warp[ROW_WARPS];
  __shared__ Band found;
  Tally bins[OWN_BINS], own = {};
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) own = own + (bins[i] = histogram[threadIdx.x * OWN_BINS + i]);
  const Tally through = {running_sum(own.count), running_sum(own.mass)};
  if (lane_index() == WARP - 1) of_warp[warp_index()] = through;
  __syncthreads();
  Tally nearer = band.nearer + Tally{through.count - own.count, through.mass - own.mass};
  for (int warp = 0; warp < warp_index(); warp++) nearer = nearer + of_warp[warp];
#pragma unroll
  for (int i = 0; i < OWN_BINS; nearer = nearer + bins[i++]) {
    const u32 bin = threadIdx.x * OWN_BINS + i, low = start + (bin << shift);
    if (!nearer.reaches(goal) && (nearer + bins[i]).reaches(goal))
      found = {bin ? low : band.low, min(band.high, low + (1u << shift) - 1), nearer, bins[i]};
  }
  if (threadIdx.x == ROW_THREADS - 1 && !nearer.reaches(goal)) found = {band.high, band.high, nearer, {}};
  __syncthreads();
  return found;
}

// Narrows bands down for one block. It lists a band's distances if they fit, so as to read the row only once.
struct Narrower {
  struct Shared {
    Histogram<FINE_BINS> histogram;
    u32 list[LIST_CAPACITY];
    int size;
  };

  const Row& row;
  Shared& shared;
  u32 listed_low = 1, listed_high = 0;
  int listed = 0;

  // Returns a band whose far end is the least distance at which the tally reaches `goal`, or one that keeps
  // the same tokens. A band's count is COUNTLESS if it is not known.
  DEVICE Band narrow(Band band, Tally goal) {
    const auto anywhere = [](int) { return true; };
    while (band.low < band.high && band.own.count > 1) {
      if (!holds(band) && (band.own.count <= LIST_CAPACITY || band.own.count == COUNTLESS)) {
        if (threadIdx.x == 0) shared.size = 0;
        __syncthreads();
        row.each<4>(band.low, band.high, anywhere, [&](u32 distance, int) {
          if (const int index = atomicAdd(&shared.size, 1); index < LIST_CAPACITY)
            shared.list[index] = distance;
        });
        __syncthreads();
        listed_low = band.low, listed_high = band.high, listed = shared.size;
      }
      const int shift = 64 - __clzll((band.high - band.low) / FINE_BINS);
      const auto add = [&](u32 distance, int) {
        shared.histogram.add((distance - band.low) >> shift, distance);
      };
      shared.histogram.clear(threadIdx.x, ROW_THREADS);
      __syncthreads();
      if (holds(band)) {
        for (int i = threadIdx.x; i < listed; i += ROW_THREADS)
          if (shared.list[i] - band.low <= band.high - band.low) add(shared.list[i], 0);
      } else {
        row.each<1>(band.low, band.high, anywhere, add);
      }
      __syncthreads();
      band = band_of_goal(shared.histogram, band.low, shift, band, goal);
    }
    return band;
  }

  DEVICE bool holds(const Band& band) const {
    return listed_low <= band.low && band.high <= listed_high && listed <= LIST_CAPACITY;
  }
};
