// Gated DeltaNet for many tokens, in chunks of 32 on tensor cores.
//
// Let S be the state before a chunk, and d[i] the decay from there up to its token i. The corrections u that
// the tokens write, their outputs o, and the state after the last one, n, are
//
//   u[i] = sum over j of T[i][j] (v[j] - d[j] S k[j])
//   o[i] = d[i] S q[i] + sum over j of P[i][j] u[j]
//   S'   = d[n] S + sum over j of (d[n] / d[j]) u[j] k[j]
//
// where, for j up to i, P[i][j] = (d[i] / d[j]) q[i] . k[j], and T solves the triangular system in which
// each correction depends on the earlier ones. Neither involves S.
//
// `prepare_chunks` convolves and finds T and P for all chunks and heads at once, a block for each.
// `scan_chunks` then passes through a span's chunks in order. Each warp holds 16 rows of one head's S in its
// accumulators, and needs nothing from the others. `finish_outputs` norms and gates, a block for each token.
#include "delta.cuh"

constexpr int CHUNK_TOKENS = WARP;
constexpr int PREPARE_THREADS = 4 * WARP, SCAN_THREADS = SCAN_WARPS * WARP, FINISH_THREADS = 256;

// What `prepare_chunks` leaves for a head and token. Its size is an odd number of 16-byte vectors, which
// spreads a chunk's records over the banks.
constexpr int T_AT = HEAD_CHANNELS, P_AT = T_AT + CHUNK_TOKENS;
struct alignas(16) Record {
  half halves[P_AT + CHUNK_TOKENS];  // the channels, queries and keys at unit length; a row of T; one of P
  float decay, remaining_decay;      // d[i], and d[n] / d[i]
  float log_decay, strength;
};
constexpr int RECORD_VECTORS = sizeof(Record) / sizeof(uint4);
static_assert(sizeof(Record) == RECORD_BYTES, "delta_net.py must agree on the size of a record");

using Records = Record[CHUNK_TOKENS];
using TokenSums = float[CHUNK_TOKENS / 8][4];  // 16 rows by a chunk's tokens, as `mma` leaves them

DEVICE uint4* stored_records(const Delta& args, int head, int row) {
  return reinterpret_cast<uint4*>(args.records) + (u64(head) * args.rows + row) * RECORD_VECTORS;
}

// sums += a[16 x 16] times the 16 halves from `column` of each record.
DEVICE void multiply_records(TokenSums& sums, uint4 a, const Records& records, int column) {
  const int lane = lane_index();
#pragma unroll
  for (int n = 0; n < CHUNK_TOKENS / 8; n += 2) {
    const uint4 b =
        load_fragments(records[(n + lane / 16) * 8 + lane % 8].halves + column + lane / 8 % 2 * 8);
    mma(sums[n], a.x, a.y, a.z, a.w, b.x, b.y);
    mma(sums[n + 1], a.x, a.y, a.z, a.w, b.z, b.w);
  }
}

// Fills the queries, keys or values of a chunk's records. A thread takes 8 channels of a run of tokens.
template <int FIRST_CHANNEL, int SIZE>
DEVICE void convolve(const Delta& args, const StepSpan& span, int first_token, int head, Records& records) {
  constexpr int RUN = CHUNK_TOKENS * HEAD_LANES / PREPARE_THREADS;
  const int column = head_column(), first = threadIdx.x / HEAD_LANES * RUN;
  const bool exists = column < SIZE;
  const int own = FIRST_CHANNEL + (exists ? column : 0), channel = args.channel(head, own);
  Chunk inputs[HISTORY + RUN], sums[RUN] = {};
#pragma unroll
  for (int i = 0; i < HISTORY + RUN; i++) {
    const int token = first_token + first + i - HISTORY;
    if (token >= span.count || (token < 0 && span.source == PADDING)) inputs[i] = {};
    else if (token >= 0) inputs[i] = Chunk::load(args.input(span.first_row + token) + channel);
    else
      inputs[i] =
          Chunk::load(args.state(span.source, head) + HISTORY_AT + (HISTORY + token) * HEAD_CHANNELS + own);
  }
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const Chunk weights = Chunk::load(args.convolution + tap * args.channels() + channel);
#pragma unroll
    for (int i = 0; i < RUN * CHUNK; i++)
      sums[i / CHUNK][i % CHUNK] += weights[i % CHUNK] * inputs[i / CHUNK + tap][i % CHUNK];
  }
#pragma unroll
  for (int t = 0; t < RUN; t++) {
#pragma unroll
    for (int i = 0; i < CHUNK; i++) sums[t][i] = silu(sums[t][i]);
    if (FIRST_CHANNEL != VALUES_AT) sums[t] = at_unit_length(sums[t], exists);
    if (exists) sums[t].store(records[first + t].halves + own);
  }
}

using System = float[CHUNK_TOKENS][CHUNK_TOKENS + 4];  // how much correction j takes from correction i

// Two warps find the system from the keys, and two find P from the queries, 16 tokens each.
DEVICE void relate_tokens(Records& records, System& system) {
  const bool from_keys = warp_index() < 2;
  const int first = warp_index() % 2 * MMA_SIZE, lane = lane_index();
  TokenSums sums = {};
#pragma unroll
  for (int column = 0; column < KEY_SIZE; column += MMA_SIZE) {
    const half* own = records[first + lane % 16].halves + (from_keys ? KEYS_AT : QUERIES_AT);
    multiply_records(sums, load_fragments(own + column + lane / 16 * 8), records, KEYS_AT + column);
  }
#pragma unroll
  for (int entry = 0; entry < CHUNK_TOKENS / 2; entry++) {
    const int i = first + lane / 4 + entry % 4 / 2 * 8, j = token_of(entry / 4, entry);
    const float value =
        j <= i ? sums[entry / 4][entry % 4] * fast_exp2(records[i].log_decay - records[j].log_decay) : 0;
    if (from_keys) system[i][j] = value * records[i].strength;
    else records[i].halves[P_AT + j] = to_half(value);
  }
}

// Lane j finds column j of T by forward substitution.
DEVICE void solve(Records& records, const System& system) {
  float column[CHUNK_TOKENS];
#pragma unroll
  for (int i = 0; i < CHUNK_TOKENS; i++) {
    column[i] = i == lane_index() ? records[i].strength : 0;
#pragma unroll
    for (int j = 0; j < i; j++) column[i] -= system[i][j] * column[j];
  }
#pragma unroll
  for (int i = 0; i < CHUNK_TOKENS; i++) records[i].halves[T_AT + lane_index()] = to_half(column[i]);
}

KERNEL(prepare_chunks, PREPARE_THREADS, 4, Delta) {
  __shared__ Records records;
  alignas(16) __shared__ System system;
  begin_kernel();
  StepSpan span;
  int first_token;
  if (!find_tile<CHUNK_TOKENS>(args.spans, args.span_count, blockIdx.y, span, first_token)) return;
  const int head = blockIdx.x, first_row = span.first_row + first_token,
            count = min(CHUNK_TOKENS, span.count - first_token);

  if (warp_index() == 0) {
    const int token = lane_index();
    Record& record = records[token];
    record.strength = token < count ? args.strength(first_row + token, head) : 0;
    record.log_decay = running_sum(token < count ? args.log_decay(first_row + token, head) : 0);
    record.decay = fast_exp2(record.log_decay);
    record.remaining_decay = fast_exp2(__shfl_sync(ALL_LANES, record.log_decay, WARP - 1) - record.log_decay);
  }
  convolve<QUERIES_AT, KEY_SIZE>(args, span, first_token, head, records);
  convolve<KEYS_AT, KEY_SIZE>(args, span, first_token, head, records);
  convolve<VALUES_AT, VALUE_SIZE>(args, span, first_token, head, records);
  __syncthreads();
  relate_tokens(records, system);
  __syncthreads();
  if (warp_index() == 0) solve(records, system);
  __syncthreads();
  for (int i = threadIdx.x; i < count * RECORD_VECTORS; i += PREPARE_THREADS)
    stored_records(args, head, first_row)[i] = reinterpret_cast<const uint4*>(records)[i];
}

// A warp's 16 rows of S. A lane's two rows are neighbours in the state, so that its values come as pairs.
struct Slice {
  float sums[KEY_SIZE / 8][4];

  static DEVICE int row() {
    return (blockIdx.x * SCAN_WARPS + warp_index()) * MMA_SIZE + lane_index() / 4 * 2;
  }

  // Calls `visit(first, second, offset)` for every two floats that lie together in the state.
  template <class Visit>
  DEVICE void each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < KEY_SIZE / 4; i++)
      visit(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1],
            (row() + i % 2) * KEY_SIZE + token_of(i / 2, 0));
  }

  // Calls `visit(upper, lower, token)` for each of the lane's tokens.
  template <class Visit>
  static DEVICE void each_token(TokenSums& of_tokens, Visit visit) {
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS / 4; i++)
      visit(of_tokens[i / 2][i % 2], of_tokens[i / 2][2 + i % 2], token_of(i / 2, i));
  }

  static DEVICE void multiply_tokens(TokenSums& out, const TokenSums& in, const Records& records,
                                     int column) {
#pragma unroll
    for (int n = 0; n < CHUNK_TOKENS / 8; n += 2)
      multiply_records(out, to_operand(in[n], in[n + 1]), records, column + n * 8);
  }

  DEVICE void advance(const Delta& args, const Records& records, int head, int first_row, int count) {
    TokenSums errors = {}, outputs = {}, corrections = {};
#pragma unroll
    for (int n = 0; n < KEY_SIZE / 8; n += 2) {
      const uint4 state = to_operand(sums[n], sums[n + 1]);
      multiply_records(errors, state, records, KEYS_AT + n * 8);
      multiply_records(outputs, state, records, QUERIES_AT + n * 8);
    }
    each_token(errors, [&](float& upper, float& lower, int token) {
      const float2 value = from_pair(at<u32>(records[token].halves + VALUES_AT + row()));
      upper = value.x - records[token].decay * upper, lower = value.y - records[token].decay * lower;
    });
    multiply_tokens(corrections, errors, records, T_AT);
    each_token(outputs, [&](float& upper, float& lower, int token) {
      upper *= records[token].decay, lower *= records[token].decay;
    });
    multiply_tokens(outputs, corrections, records, P_AT);
    each_token(corrections, [&](float& upper, float& lower, int token) {
      upper *= records[token].remaining_decay, lower *= records[token].remaining_decay;
    });

    const float decay = records[count - 1].decay;
    each_pair([&](float& first, float& second, int) { first *= decay, second *= decay; });
#pragma unroll
    for (int t = 0; t < CHUNK_TOKENS / 8; t += 2) {
      const uint4 a = to_operand(corrections[t], corrections[t + 1]);
#pragma unroll
      for (int n = 0; n < KEY_SIZE / 8; n += 2) {
        const uint4 keys = load_fragments_transposed(records[t * 8 + lane_index() % 16].halves + KEYS_AT +
                                                     (n + lane_index() / 16) * 8);
        mma(sums[n], a.x, a.y, a.z, a.w, keys.x, keys.y);
        mma(sums[n + 1], a.x, a.y, a.z, a.w, keys.z, keys.w);
      }
    }
    each_token(outputs, [&](float upper, float lower, int token) {
      if (token < count)
        at<u32>(args.output(first_row + token, head) + row()) = to_saturated_pair(upper, lower);
    });
  }
};

// Oldest first, so that the source may be the target.
DEVICE void store_history(const Delta& args, const StepSpan& span, int head) {
  for (int own = threadIdx.x; own < HEAD_CHANNELS; own += SCAN_THREADS)
    for (int i = 0; i < HISTORY; i++) {
      const int token = span.count - HISTORY + i;
      float input = 0;
      if (token >= 0) input = to_float(args.input(span.first_row + token)[args.channel(head, own)]);
      else if (span.source != PADDING)
        input = args.state(span.source, head)[HISTORY_AT + (HISTORY + token) * HEAD_CHANNELS + own];
      args.state(span.target, head)[HISTORY_AT + i * HEAD_CHANNELS + own] = input;
    }
}

KERNEL(scan_chunks, SCAN_THREADS, 1, Delta) {
  Records* stages = static_cast<Records*>(dynamic_shared());
  begin_kernel();
  const int head = blockIdx.y;
  const StepSpan span = args.spans[blockIdx.z];
  if (span.count == 0) return;

  // Records beyond the span's last are zero, which makes their tokens change nothing.
  const auto fetch = [&](int chunk) {
    const int stored = (span.count - chunk * CHUNK_TOKENS) * RECORD_VECTORS;
    const uint4* source = stored_records(args, head, span.first_row + chunk * CHUNK_TOKENS);
    uint4* target = reinterpret_cast<uint4*>(stages[chunk % STAGES]);
    if (stored > 0) {
#pragma unroll
      for (int first = 0; first < CHUNK_TOKENS * RECORD_VECTORS; first += SCAN_THREADS) {
        const int i = first + threadIdx.x;
        if (i >= CHUNK_TOKENS * RECORD_VECTORS) break;
        if (i < stored) copy_async(target + i, source + i);
        else target[i] = {};
      }
    }
    commit_copies();
  };
  for (int chunk = 0; chunk < STAGES; chunk++) fetch(chunk);

  Slice slice;
  slice.each_pair([&](float& first, float& second, int offset) {
    const float2 stored =
        span.source == PADDING ? float2{} : at<float2>(args.state(span.source, head) + offset);
    first = stored.x, second = stored.y;
  });
  for (int chunk = 0; chunk * CHUNK_TOKENS < span.count; chunk++) {
    const int first_token = chunk * CHUNK_TOKENS;
    await_copies<STAGES - 1>();
    __syncthreads();
    slice.advance(args, stages[chunk % STAGES], head, span.first_row + first_token,
                  min(CHUNK_TOKENS, span.count - first_token));
    __syncthreads();
    fetch(chunk + STAGES);
  }
  slice.each_pair([&](float first, float second, int offset) {
    at<float2>(args.state(span.target, head) + offset) = {first, second};
  });
  if (blockIdx.x == 0) store_history(args, span, head);
}

KERNEL(finish_outputs, FINISH_THREADS, 1, Delta) {
  begin_kernel();
  const int row = blockIdx.x, column = head_column();
  for (int first = 0; first < args.value_heads; first += FINISH_THREADS / HEAD_LANES) {
    const int head = first + threadIdx.x / HEAD_LANES;
    const bool exists = head < args.value_heads && column < VALUE_SIZE;
    Chunk values = {}, gates = {};
    if (exists)
      values = Chunk::load(args.output(row, head) + column),
      gates = Chunk::load(args.gates(row, head) + column);
    const float scale = args.output_scale(reduce_lanes<HEAD_LANES>(values.sum_of_squares(), Sum()));
    if (!exists) continue;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) gates[i] = silu(gates[i]) * scale;
    values.times(gates).times(Chunk::load(args.norm + column)).store(args.output(row, head) + column);
  }
}
