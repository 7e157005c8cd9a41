// A GEMM of FP4 weights and many tokens, with the block-scaled `mma` of sm_120a.
//
// A strip's codes and scales are that instruction's A operand unchanged. Its B operand must be FP4 too, which
// alone would give an error of about 10%. So an input is split into two terms, the second being the rounding
// error of the first, and every weight is multiplied by both.
//
// `split_inputs` gives a block one token, and a warp one strip's width of it at a time. `multiply` gives a
// block TOKEN_GROUPS groups of tokens, which its warps share through L1, and a warp TILES tiles of 16 rows.
//
//   FORMAT   MXFP4 or one of the NVFP4 formats. Inputs get the same kind of scale.
#include "low_precision.cuh"

constexpr bool POWERS = FORMAT::FILE_BYTES == MXFP4::FILE_BYTES;  // scales are E8M0 for 32, not E4M3 for 16
constexpr int SCALE_CHUNKS = POWERS ? 4 : 2;
constexpr int TERMS = 2;
constexpr int PARTS = STRIP_GROUPS / 2;  // parts of 64 columns, the depth of one `mma`
constexpr float E2M1_MAX = 6.0f;
constexpr int WARPS = 4, TILES = 2, TOKEN_GROUPS = 8;
constexpr int WARP_STRIPS = 2 * TILES;

// One term of GROUP_TOKENS tokens, for a strip's columns. Tokens have the lanes that rows have in a strip.
struct alignas(16) Term {
  u32 codes[STRIP_GROUPS / 4][WARP][4];
  u8 scales[GROUP_TOKENS][PARTS][4];
};
static_assert(TERMS * sizeof(Term) == INPUT_STRIP_BYTES, "fp4.py must agree on the size of the inputs");

DEVICE int term_at(int token_group, int strip, int row_strips) {
  return ((token_group / TOKEN_GROUPS * row_strips + strip) * TOKEN_GROUPS + token_group % TOKEN_GROUPS) *
         TERMS;
}

struct Scale {
  u32 code;
  float value;
};

DEVICE Scale scale_for(float wanted) {
  constexpr int EXPONENT_AT = 23;
  if (POWERS) {
    const u32 code = max((__float_as_uint(wanted) + (1u << EXPONENT_AT) - 1) >> EXPONENT_AT, 1u);
    return {code, __uint_as_float(code << EXPONENT_AT)};
  }
  const u32 code = to_e4m3(wanted, 0);
  return {code, to_float(code << 7) * E4M3_SHRINKAGE};
}

// Returns the chunk's codes, in the order of `TableCodes`, and leaves their rounding error in `rest`.
DEVICE u32 take_term(Chunk& rest, float scale) {
  const float inverse = scale > 0 ? 1 / scale : 0;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < CHUNK; i++) {
    const float size = fminf(fabsf(rest[i]) * inverse, E2M1_MAX);
    const int binade = (size >= 2) + (size >= 4);  // its values are 1/2, 1 or 2 apart
    const float step = 0.5f * (1 << binade);
    const int steps = __float2int_rn(size / step);
    word |= u32(steps + 2 * binade + 8 * (rest[i] < 0)) << (i % 4 * 8 + i / 4 * 4);
    rest[i] -= copysignf(steps * step * scale, rest[i]);
  }
  return word;
}

struct InputArguments {
  const half* x;
  Term* terms;  // [blocks of tokens, strips, TOKEN_GROUPS, TERMS]
  float* units;
  int columns;
};

KERNEL(split_inputs, ROW_THREADS, 1, InputArguments) {
  begin_kernel();
  const int token = blockIdx.x, row_strips = ceil_div(args.columns, STRIP_COLUMNS);
  const int chunk = lane_index(), group = chunk / ROW_LANES,
            lane = token % GROUP_TOKENS * ROW_LANES + own_chunk();
  const half* x = args.x + u64(token) * args.columns;
  const float unit = token_unit(x, args.columns, E2M1_MAX * E4M3_MAX);
  if (threadIdx.x == 0) args.units[token] = unit;
  for (int strip = warp_index(); strip < row_strips; strip += ROW_THREADS / WARP) {
    const int column = strip * STRIP_COLUMNS + chunk * CHUNK;
    Chunk rest = column < args.columns ? Chunk::load(x + column).times(1 / unit) : Chunk{};
    for (int i = 0; i < TERMS; i++) {
      Term& term = args.terms[term_at(token / GROUP_TOKENS, strip, row_strips) + i];
      const Scale scale = scale_for(reduce_lanes<SCALE_CHUNKS>(largest_of(rest), Largest()) / E2M1_MAX);
      term.codes[group / 4][lane][group % 4] = take_term(rest, scale.value);
      if (chunk % SCALE_CHUNKS == 0)
        term.scales[token % GROUP_TOKENS][group / 2][chunk % (2 * ROW_LANES) / SCALE_CHUNKS] = scale.code;
    }
  }
}

// These return a part's scales, from the lowest byte on, and the float32 factor of those scales.
DEVICE u32 scales_of(const MXFP4& share, int part) { return share.scales[part / 2] >> part % 2 * 16; }
DEVICE float unit_of(const MXFP4&, int) { return 1; }

template <int UNITS>
DEVICE u32 scales_of(const Nvfp4<UNITS>& share, int part) {
  return share.scales[part];
}

template <int UNITS>
DEVICE float unit_of(const Nvfp4<UNITS>& share, int part) {
  return __uint_as_float(share.unit_bits(part));
}

// A lane's share of a `Term`.
struct Operand {
  alignas(16) u32 codes[STRIP_GROUPS], scales[PARTS];

  DEVICE explicit Operand(const Term& term) {
    for (int i = 0; i < STRIP_GROUPS / 4; i++)
      at<uint4>(codes + 4 * i) = at<uint4>(term.codes[i][lane_index()]);
    at<uint4>(scales) = at<uint4>(term.scales[lane_index() / ROW_LANES]);
  }
};

DEVICE void multiply_tile(float (&sums)[4], const FORMAT& upper, const FORMAT& lower,
                          const Operand (&terms)[TERMS]) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const int a = 2 * part, b = a + 1;
    const uint4 weights = {upper.codes[a], lower.codes[a], upper.codes[b], lower.codes[b]};
    const u32 scales = own_chunk() % 2 ? scales_of(lower, part) : scales_of(upper, part);
    float own[4] = {};
#pragma unroll
    for (const Operand& term : terms)
      scaled_mma<POWERS>(own, weights, {term.codes[a], term.codes[b]}, scales, term.scales[part]);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += own[i] * unit_of(i < 2 ? upper : lower, part);
  }
}

struct Arguments {
  Target target;
  const u8* strips;
  const Term* terms;
  const float* units;
  int tokens, rows, columns;
};

DEVICE void write_result(const Arguments& args, int token, int row, float sum) {
  if (token >= args.tokens || row >= args.rows) return;
  const Target& target = args.target;
  const float value = sum * args.units[token];
  if (target.kind == Target::ADD) {
    atomicAdd(target.floats(token) + row, value);
  } else if (target.kind == Target::STORE_FLOATS) {
    target.floats(token)[row] = value;
  } else {
    half& out = target.halves(token)[row];
    out = to_half<SATURATES>(target.kind == Target::GATE ? glu(to_float(out), value) : value);
  }
}

// Tokens beyond the last hold whatever was in memory. Their sums are discarded.
KERNEL(multiply, WARPS* WARP, 2, Arguments) {
  begin_kernel();
  const int lane = lane_index(), row_strips = ceil_div(args.columns, STRIP_COLUMNS);
  const int first_group = blockIdx.x * TOKEN_GROUPS;
  const int first_strip_row = (blockIdx.y * WARPS + warp_index()) * WARP_STRIPS;
  const auto load = [&](FORMAT(&shares)[WARP_STRIPS], int strip) {
#pragma unroll
    for (int i = 0; i < WARP_STRIPS; i++) {
      const u64 strip_row = min(first_strip_row + i, (args.rows - 1) / STRIP_ROWS);
      load_strip(shares[i], args.strips + (strip_row * row_strips + strip) * FORMAT::STRIP_BYTES, lane);
    }
  };

  float sums[TOKEN_GROUPS][TILES][4] = {};
  FORMAT current[WARP_STRIPS], next[WARP_STRIPS];
  load(next, 0);
  for (int strip = 0; strip < row_strips; strip++) {
#pragma unroll
    for (int i = 0; i < WARP_STRIPS; i++) current[i] = next[i];
    if (strip + 1 < row_strips) load(next, strip + 1);
#pragma unroll
    for (int t = 0; t < TOKEN_GROUPS; t++) {
      const Term* stored = args.terms + term_at(first_group, strip, row_strips) + t * TERMS;
      const Operand terms[] = {Operand(stored[0]), Operand(stored[1])};
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
        multiply_tile(sums[t][tile], current[2 * tile], current[2 * tile + 1], terms);
    }
  }

#pragma unroll
  for (int t = 0; t < TOKEN_GROUPS; t++)
#pragma unroll
    for (int i = 0; i < TILES * 4; i++)
      write_result(args, (first_group + t) * GROUP_TOKENS + own_chunk() * 2 + i % 2,
                   (first_strip_row + i / 2) * STRIP_ROWS + lane / ROW_LANES, sums[t][i / 4][i % 4]);
}
