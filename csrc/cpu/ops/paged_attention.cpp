// Attention over the paged KV cache, which already holds the step's keys and values.
//
// The queries of a span that share a KV head are cut into tiles, and a tile's keys into parts whose softmaxes
// are merged in order. A decoding span has too few tiles to occupy the threads, so each part is a task and
// the number of parts follows the thread count. A longer span's parts depend only on key positions: stripes
// of keys are dealt round-robin to kStrands parts, called strands. So its result is the same however the
// prompt is chunked, and whether a task is a whole tile or, in a step with few tiles, one part.
//
// A draft tree's node is decoded with its ancestors' keys read as if they had been accepted, so its result is
// bit-identical to a plain step's. Nodes share a tile, and so its KV reads, whenever that changes no result.
#include <algorithm>
#include <bitset>
#include <cmath>
#include <utility>

#include "ops/spans.h"

namespace sluice {
namespace {

constexpr int kTasksPerThread = 4;
constexpr int kLeastPartKeys = 128;
constexpr int kStrands = 8;
constexpr int kLeastWholeTiles = 2;  // with fewer tiles per thread, a task is one part of a tile

struct ThreadScratch {
  AttentionScratch scratch;
  PartialAttention merged, partial;
};

struct Output {
  float* values;
  const float* gates;  // the output gates, or null
  const float* sink;   // the head's sink, or null
};

// Numbers the step's tiles, ordered by span, then KV head, then position.
class Tiles {
 public:
  Tiles(const PagedAttention& op, int tile_queries)
      : op_(op), group_(op.heads / op.kv_heads), size_(tile_queries) {
    for (const StepSpan* span = op.step.spans; span < op.step.spans + op.step.span_count; ++span) {
      if (span->count == 0) continue;
      const bool decoding = span->count == 1 || (op.step.trees && span->count <= kMaxTreeTokens);
      const int run = !decoding ? span->count : decode_alike(*span) ? size_ / group_ : 1;
      const int per_run = ceil_divide(run * group_, size_);
      cuts_.push_back({span, decoding, run, per_run, ceil_divide(span->count, run) * per_run});
      count += op.kv_heads * cuts_.back().per_head;
    }
  }

  int parts(const AttentionTile& tile, int threads) const {
    if (!tile.decoding)
      return std::min(kStrands, (tile.end - 1) / kStripeKeys - tile.begin / kStripeKeys + 1);
    const int keys = op_.window ? std::min(tile.end, op_.window) : tile.end;
    const int tiles = op_.kv_heads * ceil_divide(group_, size_);
    return std::max(1, std::min(kTasksPerThread * threads / tiles, keys / kLeastPartKeys));
  }

  bool is_of_one_token(int index) const { return find(index).span->count == 1; }

  // Fills in tile `index` over all its keys, and the destination of each query's result.
  void describe(int index, AttentionTile& tile, Output* outputs) const {
    const Cut& cut = find(index);
    const StepSpan* span = cut.span;
    const int kv_head = index / cut.per_head, first_token = index % cut.per_head / cut.per_run * cut.run;
    const int first = first_token * group_ + index % cut.per_run * size_;
    tile.count = std::min(size_, std::min(span->count, first_token + cut.run) * group_ - first);
    tile.decoding = cut.decoding;
    tile.in_turn = cut.decoding && is_few(std::min(tile.count, group_));
    tile.past = span->past;
    tile.skip = 0;
    tile.value_size = op_.value_size;
    tile.scale = op_.scale;
    tile.layout = op_.cache.layout;
    tile.keys = op_.cache.head_page(0, kv_head);
    tile.values = op_.cache.head_page(0, op_.cache.head_pages - op_.kv_heads + kv_head);
    tile.page_bytes = op_.cache.page_bytes();
    tile.pages = op_.step.pages + span->first_page + kv_head * op_.step.head_stride;
    tile.begin = INT32_MAX;
    tile.end = 0;
    const StepRow* entries = op_.step.rows + span->first_row;
    for (int query = 0; query < tile.count; ++query) {
      const int token = (first + query) / group_, head = kv_head * group_ + (first + query) % group_;
      const size_t row = span->first_row + token;
      const int own_key = place_of(*span, token);
      const int first_key = op_.window ? std::max(0, own_key - op_.window + 1) : 0;
      const int last_key = op_.causal ? own_key : span->past + span->count - 1;
      const size_t at = row * op_.query_stride + head * tile.layout.size;
      tile.queries[query] = {op_.queries + at, first_key, last_key,
                             cut.decoding ? path_to(entries, token) : 0};
      tile.begin = std::min(tile.begin, first_key / kKeyBlock * kKeyBlock);
      tile.end = std::max(tile.end, last_key + 1);
      outputs[query] = {op_.out + (row * op_.heads + head) * tile.layout.size,
                        op_.gates ? op_.gates + at : nullptr, op_.sinks ? op_.sinks + head : nullptr};
    }
  }

  int count = 0;

 private:
  // A span is cut into runs of tokens, and a run's queries for one KV head are cut into tiles.
  struct Cut {
    const StepSpan* span;
    bool decoding;
    int run;                // tokens per run
    int per_run, per_head;  // tiles per run and per KV head
  };

  // Finds the span of tile `index`, and changes `index` to the tile's number within that span.
  const Cut& find(int& index) const {
    const Cut* cut = cuts_.data();
    for (; index >= op_.kv_heads * cut->per_head; ++cut) index -= op_.kv_heads * cut->per_head;
    return *cut;
  }

  // Returns the index of a token's own key among those that it sees. Its position may only select its angles.
  int place_of(const StepSpan& span, int token) const {
    if (!op_.step.trees || span.count > kMaxTreeTokens) return span.past + token;
    const std::bitset<kMaxTreeTokens> path = path_to(op_.step.rows + span.first_row, token);
    return span.past + static_cast<int>(path.count()) - 1;
  }

  bool is_few(int queries) const { return 2 * queries <= size_; }

  // Returns whether plain steps would take all these nodes' queries in turn, over the same key parts.
  bool decode_alike(const StepSpan& span) const {
    int end = 0;
    for (int node = 0; node < span.count; ++node) {
      end = std::max(end, place_of(span, node) + 1);
    }
    static_assert(kLeastPartKeys % kKeyBlock == 0);
    return is_few(group_) && end / kKeyBlock == span.past / kKeyBlock && (!op_.window || end <= op_.window);
  }

  const PagedAttention& op_;
  int group_, size_;
  std::vector<Cut> cuts_;
};

// Strands are merged in the order of their numbers. A strand that a query cannot see leaves its sums intact.
void narrow_to_strand(AttentionTile& tile, int part, int parts) {
  const int first_stripe = tile.begin / kStripeKeys;
  const int wrapped =
      std::max(0, first_stripe % kStrands + parts - kStrands);  // these wrap round to the lowest numbers
  const int stripe = first_stripe + (part + parts - wrapped) % parts;
  tile.begin = std::max(tile.begin, stripe * kStripeKeys);
  tile.skip = (kStrands - 1) * kStripeKeys;
}

void narrow_to_run(AttentionTile& tile, int part, int parts) {
  const int64_t blocks = ceil_divide(tile.end - tile.begin, kKeyBlock);
  tile.end = std::min(tile.end, tile.begin + static_cast<int>(blocks * (part + 1) / parts) * kKeyBlock);
  tile.begin += static_cast<int>(blocks * part / parts) * kKeyBlock;
}

void attend_to_part(const Kernels& kernels, AttentionTile tile, int part, int parts,
                    AttentionScratch& scratch, PartialAttention& out) {
  (tile.decoding ? narrow_to_run : narrow_to_strand)(tile, part, parts);
  kernels.attend(tile, scratch, out);
}

void merge(const AttentionTile& tile, const PartialAttention& part, PartialAttention& merged) {
  const int size = tile.value_size;
  for (int query = 0; query < tile.count; ++query) {
    const float best = std::max(merged.maximum[query], part.maximum[query]);
    const float keep = std::exp(merged.maximum[query] - best), weight = std::exp(part.maximum[query] - best);
    merged.maximum[query] = best;
    merged.sum[query] = keep * merged.sum[query] + weight * part.sum[query];
    for (int at = query * size; at < (query + 1) * size; ++at) {
      merged.values[at] = keep * merged.values[at] + weight * part.values[at];
    }
  }
}

// A sink joins the softmax here, once all the parts have been merged.
void finish(const Kernels& kernels, const AttentionTile& tile, const PartialAttention& merged,
            const Output* outputs) {
  const int size = tile.value_size;
  for (int query = 0; query < tile.count; ++query) {
    float sum = merged.sum[query];
    if (outputs[query].sink) sum += std::exp(*outputs[query].sink - merged.maximum[query]);
    const float *values = merged.values + query * size, factor = 1 / sum;
    float* out = outputs[query].values;
    for (int at = 0; at < size; ++at) out[at] = factor * values[at];
    if (outputs[query].gates) kernels.gate_head(out, size, outputs[query].gates);
  }
}

// Returns how many tasks a tile is split into.
int count_tasks(const Tiles& tiles, int index, int threads) {
  const bool has_idle_threads = threads > 1 && tiles.count < kLeastWholeTiles * threads;
  if (!has_idle_threads && !tiles.is_of_one_token(index)) return 1;
  AttentionTile tile;
  Output outputs[kMaxTileQueries];
  tiles.describe(index, tile, outputs);
  return tiles.parts(tile, threads);
}

// Runs as many tiles from `first` on as scratch memory has partial results for. Returns the next tile.
int run_round(const Tiles& tiles, int first, Machine& machine) {
  static_assert(kStrands <= 2 * kTasksPerThread, "a round of two threads holds a tile's parts");
  struct Task {
    int tile, part, parts, partial;  // `parts` is 1 for a whole tile
  };
  const int threads = machine.pool.threads();
  std::vector<Task> tasks, merges;
  int end = first;
  for (int used = 0; end < tiles.count; ++end) {
    const int parts = count_tasks(tiles, end, threads);
    if (parts > 1 && used + parts > kTasksPerThread * threads) break;
    for (int part = 0; part < parts; ++part) tasks.push_back({end, part, parts, used + part});
    if (parts > 1) merges.push_back({end, 0, parts, std::exchange(used, used + parts)});
  }

  PartialAttention* partials = machine.shared_scratch<PartialAttention>();
  machine.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
    const Task& task = tasks[index];
    ThreadScratch& own = *machine.thread_scratch<ThreadScratch>(thread);
    AttentionTile tile;
    Output outputs[kMaxTileQueries];
    tiles.describe(task.tile, tile, outputs);
    if (task.parts > 1) {
      return attend_to_part(machine.kernels, tile, task.part, task.parts, own.scratch,
                            partials[task.partial]);
    }
    for (int part = 0, parts = tiles.parts(tile, threads); part < parts; ++part) {
      attend_to_part(machine.kernels, tile, part, parts, own.scratch, part ? own.partial : own.merged);
      if (part) merge(tile, own.partial, own.merged);
    }
    finish(machine.kernels, tile, own.merged, outputs);
  });
  if (merges.empty()) return end;
  machine.pool.run(static_cast<int>(merges.size()), [&](int index, int) {
    AttentionTile tile;
    Output outputs[kMaxTileQueries];
    tiles.describe(merges[index].tile, tile, outputs);
    PartialAttention* parts = partials + merges[index].partial;
    for (int part = 1; part < merges[index].parts; ++part) merge(tile, parts[part], parts[0]);
    finish(machine.kernels, tile, parts[0], outputs);
  });
  return end;
}

}  // namespace

Scratch PagedAttention::scratch(int threads) {
  return {sizeof(PartialAttention) * kTasksPerThread * threads, sizeof(ThreadScratch)};
}

void PagedAttention::operator()(Machine& machine) const {
  const Tiles tiles(*this, machine.kernels.tile_queries);
  for (int done = 0; done < tiles.count;) done = run_round(tiles, done, machine);
}

}  // namespace sluice
