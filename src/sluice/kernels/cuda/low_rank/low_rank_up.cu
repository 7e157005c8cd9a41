// Adds the products with an adapter's B to the stored results of a matmul.
//
// The grid is (columns, tokens, matrices), and a warp takes 16 tokens by 32 columns. It orders B's rows so
// that a lane ends up with one chunk of each of two tokens. If GATED, `results` has the gates and then the
// up projections, and their GLU goes to `gated`.
#include "glu.cuh"
#include "low_rank.cuh"

constexpr int THREADS = 256, WARP_COLUMNS = 4 * CHUNK;

struct Arguments {
  LowRank low_rank;
  void* results;
  half* gated;
  int starts[MAX_UPS + 1];  // each matrix's first column of `results`, and the end of the last
  int tokens, stride, is_half;
};

// A lane's chunks of one matrix's results. Only in an odd matrix do they have to move value by value.
struct Results {
  Chunk chunks[2];

  template <class Whole, class Single>
  static DEVICE void each(const Arguments& args, int index, int token, int row, Whole whole, Single single) {
    const int column = args.starts[index] + row, count = min(CHUNK, args.starts[index + 1] - column);
#pragma unroll
    for (int which = 0; which < 2; which++) {
      if (token + 8 * which >= args.tokens) continue;
      const u64 first = u64(token + 8 * which) * args.stride + column;
      if (count == CHUNK && first % CHUNK == 0) {
        whole(which, first);
      } else {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
          if (i < count) single(which, i, first + i);
      }
    }
  }

  DEVICE Results(const Arguments& args, int index, int token, int row) : chunks{} {
    const half* halves = static_cast<half*>(args.results);
    const float* floats = static_cast<float*>(args.results);
    const bool is_half = GATED || args.is_half;
    const auto whole = [&](int which, u64 at) {
      chunks[which] = is_half ? Chunk::load(halves + at) : Chunk::load(floats + at);
    };
    each(args, index, token, row, whole,
         [&](int which, int i, u64 at) { chunks[which][i] = is_half ? to_float(halves[at]) : floats[at]; });
  }

  DEVICE void store(const Arguments& args, int index, int token, int row) const {
    const auto whole = [&](int which, u64 at) {
      if (args.is_half) chunks[which].store(static_cast<half*>(args.results) + at);
      else chunks[which].store(static_cast<float*>(args.results) + at);
    };
    each(args, index, token, row, whole, [&](int which, int i, u64 at) {
      write_output(args.is_half ? STORE_HALF : STORE_FLOAT, args.results, at, chunks[which][i]);
    });
  }

  // Adds the update. The whole warp must call it. A lane gives four neighbouring columns of both operands.
  DEVICE void update(const Arguments& args, int index, int token, int first_row) {
    const Up& up = args.low_rank.ups[index];
    const int group = lane_index() / 4, last_row = args.starts[index + 1] - args.starts[index] - 1;
    const half* reduced = args.low_rank.reduced + up.first;
    float sums[4][4] = {};
    for (int first = 0; first < up.rank; first += MMA_SIZE) {
      const int column = first + lane_index() % 4 * 4;
      const auto load = [&](const half* row) { return column < up.rank ? at<uint2>(row + column) : uint2{}; };
      const uint2 upper = load(reduced + min(token, args.tokens - 1) * args.low_rank.stride);
      const uint2 lower = load(reduced + min(token + 8, args.tokens - 1) * args.low_rank.stride);
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const int row = min(first_row + group / 2 * CHUNK + 2 * n + group % 2, last_row);
        const uint2 b = load(up.rows + row * up.rank);
        mma(sums[n], upper.x, lower.x, upper.y, lower.y, b.x, b.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * CHUNK; i++) {
      float& value = chunks[i / CHUNK][i % CHUNK];
      value = (GATED ? glu_operand(value) : value) + sums[i % CHUNK / 2][i / CHUNK * 2 + i % 2];
    }
  }
};

KERNEL(expand, THREADS, 1, Arguments) {
  const int index = blockIdx.z, rows = args.starts[index + 1] - args.starts[index];
  const int first_row = (blockIdx.x * (THREADS / WARP) + warp_index()) * WARP_COLUMNS;
  const int token = blockIdx.y * MMA_SIZE + lane_index() / 4, row = first_row + lane_index() % 4 * CHUNK;
  begin_kernel();
  if (first_row >= rows) return;
  Results own(args, index, token, row);
  if constexpr (GATED) {
    Results ups(args, 1, token, row);
    own.update(args, 0, token, first_row), ups.update(args, 1, token, first_row);
#pragma unroll
    for (int which = 0; which < 2; which++) {
      Chunk& values = own.chunks[which];
#pragma unroll
      for (int i = 0; i < CHUNK; i++) values[i] = glu(values[i], ups.chunks[which][i]);
      if (token + 8 * which < args.tokens && row < rows)
        at<uint4>(args.gated + u64(token + 8 * which) * rows + row) = values.pairs<SATURATES>();
    }
  } else {
    own.update(args, index, token, first_row);
    own.store(args, index, token, row);
  }
}
