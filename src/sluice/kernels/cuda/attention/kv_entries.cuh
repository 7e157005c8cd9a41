// KV cache entries of HEAD_SIZE elements of KV_BITS each, as `KvFormat` in kernels/cache.py defines them.
//
// Neighbouring lanes share an entry, one chunk each.
#pragma once
#include "integers.cuh"
#include "step.cuh"

constexpr int HEAD_CHUNKS = HEAD_SIZE / CHUNK;
constexpr bool QUANTIZED = KV_BITS < 16;
constexpr int ZERO_CODE = 1 << (KV_BITS - 1);
constexpr int GROUP = HEAD_SIZE % 32 ? 16 : 32;
constexpr int GROUPS = HEAD_SIZE / GROUP;
constexpr int SPREAD = HEAD_SIZE & -HEAD_SIZE;
constexpr int CODE_BYTES = HEAD_SIZE * KV_BITS / 8;
constexpr int SCALE_BYTES = QUANTIZED * GROUPS * sizeof(half);
constexpr int HEAD_PAGE_BYTES = PAGE_TOKENS * (CODE_BYTES + SCALE_BYTES);

// The codes of one chunk.
struct alignas(CHUNK* KV_BITS / 8) Codes {
  u32 words[CHUNK * KV_BITS / 32];
};

// The address of a KV entry. The later entries of the head's page follow it in both arrays.
struct KvEntry {
  Codes* codes;
  half* scales;

  static DEVICE KvEntry in_head_page(u8* head_page, int index) {
    return {&at<Codes>(head_page + index * CODE_BYTES),
            &at<half>(head_page + PAGE_TOKENS * CODE_BYTES + index * SCALE_BYTES)};
  }
};

struct EncodedChunk {
  Codes codes = {};
  half scale = 0;

  // The whole warp must call it.
  DEVICE explicit EncodedChunk(const Chunk& values) {
    if constexpr (QUANTIZED) {
      u32 most = 0;  // the sign is the lowest bit, so a negative value wins a tie; NaN always wins
#pragma unroll
      for (int i = 0; i < CHUNK; i++)
        most = max(most, __float_as_uint(values[i]) << 1 | __float_as_uint(values[i]) >> 31);
      most = reduce_lanes<GROUP / CHUNK>(most, Largest());
      scale = to_half(__uint_as_float(most >> 1 | most << 31) * (-1.0f / ZERO_CODE));
      const float steps = to_float(scale) == 0 ? 0 : __fdividef(1.0f, to_float(scale));
#pragma unroll
      for (int i = 0; i < CHUNK; i++) {
        const u32 code = min(max(__float2int_rn(values[i] * steps), -ZERO_CODE), ZERO_CODE - 1) + ZERO_CODE;
        codes.words[i * KV_BITS / 32] |= code << i * KV_BITS % 32;
      }
    } else {
      at<uint4>(&codes) = values.pairs();
    }
  }

  // Reads what an earlier kernel of the step has stored.
  DEVICE EncodedChunk(KvEntry kv_entry, int column) {
    const Codes* source = kv_entry.codes + column / CHUNK;
    if constexpr (KV_BITS == 16) at<uint4>(&codes) = __ldcg(&at<uint4>(source));
    else if constexpr (KV_BITS == 8) at<uint2>(&codes) = __ldcg(&at<uint2>(source));
    else codes.words[0] = __ldcg(source->words);
    if (QUANTIZED) scale = __ldcg(kv_entry.scales + column / GROUP);
  }

  DEVICE void store(KvEntry kv_entry, int column) const {
    kv_entry.codes[column / CHUNK] = codes;
    if (QUANTIZED && column % GROUP == 0) kv_entry.scales[column / GROUP] = scale;
  }
};

constexpr u32 LESS_ZERO = PAIR_MINUS_1024 + ZERO_CODE * BOTH;
constexpr u32 PAIR_64 = PAIR_MINUS_64 ^ PAIR_SIGNS;
constexpr u32 HIGH_NIBBLES_LESS_ZERO = PAIR_MINUS_64 + 16 * ZERO_CODE * BOTH;

// Returns code `index` of each half of a word as a pair, minus the zero point.
DEVICE u32 codes_across(u32 word, int index) {
  if (KV_BITS == 8) return pair_add(__byte_perm(word, PAIR_1024, index ? 0x5351 : 0x5250), LESS_ZERO);
  const u32 bytes = word >> index / 2 * 8;
  return index % 2 ? pair_add(and_or(bytes, 0xf0 * BOTH, PAIR_64), HIGH_NIBBLES_LESS_ZERO)
                   : pair_add(and_or(bytes, 0x0f * BOTH, PAIR_1024), LESS_ZERO);
}

// Returns codes 2 * index and 2 * index + 1 of a chunk as a pair, minus the zero point.
DEVICE u32 codes_along(const Codes& codes, int index) {
  constexpr u32 FIRST = 0xffff;
  if constexpr (KV_BITS == 8) return bytes_to_pair<ZERO_CODE>(codes.words[index / 2], index % 2);
  const u32 twice = __byte_perm(codes.words[0], 0, 0x1111 * index);
  return pair_add(and_or(twice, 0x00f0000f, (PAIR_1024 & FIRST) | (PAIR_64 & ~FIRST)),
                  (LESS_ZERO & FIRST) | (HIGH_NIBBLES_LESS_ZERO & ~FIRST));
}

DEVICE uint4 decode_chunk(const Codes& codes, half scale) {
  return scale_chunk(
      {codes_along(codes, 0), codes_along(codes, 1), codes_along(codes, 2), codes_along(codes, 3)},
      pair_repeat(scale, 0));
}

// Applies the orthonormal Walsh-Hadamard transform to each run of SPREAD, but leaves out the last level of a
// run that is longer than a warp's chunks. The whole warp must call it.
DEVICE Chunk spread(Chunk values) {
#pragma unroll
  for (int distance = 1; distance < CHUNK; distance *= 2)
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
      if (i & distance) {
        const float first = values[i - distance], second = values[i];
        values[i - distance] = first + second, values[i] = first - second;
      }
#pragma unroll
  for (int distance = 1; distance < SPREAD / CHUNK && distance < WARP; distance *= 2) {
    const float sign = lane_index() & distance ? -1 : 1;
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
      values[i] = __shfl_xor_sync(ALL_LANES, values[i], distance) + sign * values[i];
  }
  return values.times(rsqrtf(SPREAD));
}
