// The GPU's end of the host queue. csrc/offload/host_queue.h has the other end, and describes the protocol.
//
// `post` and `collect` give each thread a few values. `receive_command` is one block. `move_bytes` deals
// tiles of all the command's moves to its warps in turn. A kernel that waits for the host does so until the
// host answers or closes the queue, or until its deadline.
#include "step.cuh"

constexpr int THREADS = 256;
constexpr int MAX_EXPERTS = 1024;
constexpr int MAX_MOVES = 3 * 128;
constexpr int POSTED_TABLES = 3;
constexpr int LINE_BYTES = 128;
constexpr int LANE_WORDS = 4;  // words that a lane has in flight over PCIe
constexpr int TILE_WORDS = LANE_WORDS * WARP;

struct Move {
  u64 ram_at, vram_at, bytes;
};

struct alignas(16) Command {
  int move_count, unused[3];
  int places[MAX_EXPERTS];
  Move moves[MAX_MOVES];
};

struct Mailbox {
  uint4 host;  // commands supplied, posts answered, and whether the queue is closed
  u8 rest_of_line[LINE_BYTES - sizeof(uint4)];
  volatile u32 posted, taken, gave_up;
};

// The GPU's own counters, in VRAM.
struct Counts {
  u32 posted, taken, posting_blocks, moving_blocks, gave_up;
};

struct End {
  Mailbox* mailbox;
  Counts* counts;
  float deadline_seconds;

  // Gives the whole block the same answer, even if a kernel on the other stream is giving up just now.
  DEVICE bool has_given_up() const { return __syncthreads_or(load_fresh(&counts->gave_up)); }
};

// The whole block waits until one of the host's counts has reached `wanted`. Returns false if the queue is
// closed or a kernel has given up.
DEVICE bool await_host(const End& end, u32 uint4::* count, u32 wanted) {
  bool failed = false;
  if (threadIdx.x == 0) {
    const u64 deadline = nanoseconds() + u64(end.deadline_seconds * 1e9f);
    const bool gave_up = load_fresh(&end.counts->gave_up);
    while (!failed) {
      const bool late = nanoseconds() > deadline;  // read first, in case this thread is suspended in between
      const uint4 host = load_fresh(&end.mailbox->host);
      if (!gave_up && int(host.*count - wanted) >= 0) break;
      if (late) end.mailbox->gave_up = end.counts->gave_up = 1;
      failed = gave_up || late || host.z;
    }
    __threadfence_system();
  }
  return !__syncthreads_or(failed);
}

// Returns true in exactly one thread, once every block has arrived.
DEVICE bool is_last(u32& arrived) {
  __syncthreads();
  if (threadIdx.x > 0) return false;
  if (gridDim.x == 1) return true;
  __threadfence();
  if (atomicAdd(&arrived, 1u) + 1 < gridDim.x) return false;
  arrived = 0;
  return true;
}

struct Table {
  const u32* from;
  u32* to;
  int words;
};

struct PostArguments {
  End end;
  Table tables[POSTED_TABLES];
  const half* inputs;
  float* host_inputs;
  int values;
};

KERNEL(post, THREADS, 1, PostArguments) {
  constexpr int VALUES = sizeof(float4) / sizeof(float);
  const int thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
  begin_kernel();
  if (args.end.has_given_up()) return;  // the host may still be reading the last post
  for (int i = thread * VALUES; i < args.values; i += threads * VALUES) {
    const uint2 pairs = at<uint2>(args.inputs + i);
    const float2 a = from_pair(pairs.x), b = from_pair(pairs.y);
    at<float4>(args.host_inputs + i) = {a.x, a.y, b.x, b.y};
  }
#pragma unroll
  for (const Table& table : args.tables)
    for (int i = thread; i < table.words; i += threads) table.to[i] = table.from[i];
  if (gridDim.x > 1) __threadfence_system();
  if (!is_last(args.end.counts->posting_blocks)) return;
  __threadfence_system();
  args.end.mailbox->posted = ++args.end.counts->posted;
}

struct ReceiveArguments {
  End end;
  const Command* supplied;  // the host's two command buffers
  Command* command;
  int experts;
};

KERNEL(receive_command, THREADS, 1, ReceiveArguments) {
  begin_kernel();
  const u32 number = args.end.counts->taken;
  if (!await_host(args.end, &uint4::x, number + 1)) {
    args.command->move_count = 0;
    for (int i = threadIdx.x; i < args.experts; i += THREADS) args.command->places[i] = PADDING;
    return;
  }
  // The first moves are fetched with their count, which saves a short command one PCIe round trip.
  const Command& from = args.supplied[number % 2];
  const auto* move_words = reinterpret_cast<const u64*>(from.moves);
  const int count = load_fresh(&from.move_count);
  const u64 first_word = load_fresh(move_words + threadIdx.x);
  for (int i = threadIdx.x; i * 4 < args.experts; i += THREADS)
    at<uint4>(args.command->places + 4 * i) = load_fresh(reinterpret_cast<const uint4*>(from.places) + i);
  auto* words = reinterpret_cast<u64*>(args.command->moves);
  words[threadIdx.x] = first_word;
  for (int i = THREADS + threadIdx.x; i < count * int(sizeof(Move) / sizeof(u64)); i += THREADS)
    words[i] = load_fresh(move_words + i);
  args.command->move_count = count;
}

struct MoveArguments {
  End end;
  const Command* command;
  const u64* pieces;  // the address of each piece of pinned RAM
  u8* vram;
  int piece_bits;

  template <class Word>
  DEVICE const Word* in_ram(u64 offset) const {
    const u64 within = offset & ((1ull << piece_bits) - 1);
    return reinterpret_cast<const Word*>(look_up(pieces, int(offset >> piece_bits)) + within);
  }
};

// Copies this warp's tiles of one move, from `tile` on, and returns the first of its tiles in the next move.
// Tiles start at the source's cache lines.
template <class Word>
DEVICE int move_tiles(const MoveArguments& args, const Move& move, int tile) {
  Word* to = reinterpret_cast<Word*>(args.vram + move.vram_at);
  const int words = (move.bytes + sizeof(Word) - 1) / sizeof(Word),
            lead = move.ram_at % LINE_BYTES / sizeof(Word);
  const int tiles = ceil_div(lead + words, TILE_WORDS);
  for (; tile < tiles; tile += gridDim.x * (MOVE_THREADS / WARP)) {
    const int first = tile * TILE_WORDS + lane_index() - lead;
    const Word* from[LANE_WORDS] = {};
    Word held[LANE_WORDS] = {};
#pragma unroll
    for (int i = 0; i < LANE_WORDS; i++)
      if (u32(first + i * WARP) < u32(words))
        from[i] = args.in_ram<Word>(move.ram_at + (first + i * WARP) * sizeof(Word));
#pragma unroll
    for (int i = 0; i < LANE_WORDS; i++)
      if (u32(first + i * WARP) < u32(words)) held[i] = load_fresh(from[i]);
#pragma unroll
    for (int i = 0; i < LANE_WORDS; i++)
      if (u32(first + i * WARP) < u32(words)) to[first + i * WARP] = held[i];
  }
  return tile - tiles;
}

KERNEL(move_bytes, MOVE_THREADS, 1, MoveArguments) {
  begin_kernel();
  int tile = blockIdx.x * (MOVE_THREADS / WARP) + warp_index();
  for (int index = 0; index < args.command->move_count; index++) {
    const Move move = args.command->moves[index];  // safetensors may have put its bytes at any address
    tile = move.ram_at % sizeof(uint4) == 0 ? move_tiles<uint4>(args, move, tile)
           : move.ram_at % sizeof(u64) == 0 ? move_tiles<u64>(args, move, tile)
                                            : move_tiles<u8>(args, move, tile);
  }
  Counts& counts = *args.end.counts;
  if (is_last(counts.moving_blocks) && !load_fresh(&counts.gave_up)) args.end.mailbox->taken = ++counts.taken;
}

struct CollectArguments {
  End end;
  const float* results;
  const float* bias;
  void* out;
  int values, columns, output, saturates;
};

KERNEL(collect, THREADS, 1, CollectArguments) {
  constexpr int VALUES = sizeof(uint4) / sizeof(float);
  begin_kernel();
  await_host(args.end, &uint4::y, args.end.counts->posted);
  for (int first = (blockIdx.x * THREADS + threadIdx.x) * VALUES; first < args.values;
       first += gridDim.x * THREADS * VALUES) {
    const uint4 bits = load_fresh(reinterpret_cast<const uint4*>(args.results + first));
    const u32 values[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      const float bias = args.bias ? args.bias[(first + i) % args.columns] : 0;
      const float value = __uint_as_float(values[i]) + bias;
      if (args.saturates) write_output<true>(args.output, args.out, first + i, value);
      else write_output<false>(args.output, args.out, first + i, value);
    }
  }
}
