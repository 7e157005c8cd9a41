// The store holds the offloaded weights and runs the CPU's work on them. See kernels/offload/layout.py.
//
// Only one thread at a time runs steps on a store. Any thread may read its counts and its drive's failure.
#pragma once

#include <deque>

#include "offload/feed.h"
#include "offload/long_spans.h"
#include "offload/weight_chunks.h"
#include "offload/prefetcher.h"

namespace sluice {

// Mirrors `Traffic` in kernels/offload/usage.py.
struct Traffic {
  using Count = std::atomic<uint64_t>;
  Count choices[kTiers] = {};
  Count moved_bytes{0}, computed_bytes{0}, needed_bytes{0}, prefetches{0}, used_prefetches{0};
  Count early_bytes{0}, early_nanoseconds{0};
};

// The tier of each of a layer's experts when the layer began. A prefetched expert counts as on disk.
struct Census {
  std::vector<Tier> tiers;
  std::vector<int> prefetched;
};

// The experts that the next layer's router chose when applied early. `choices` is null without a prediction.
struct ExpertPrediction {
  const int32_t* choices;
  int rows;
};

class Store {
  // Reads write to the memory and the caches' landings, so these are declared first and outlive the drive.
  Pages pages_;
  std::deque<ExpertCache> caches_;

 public:
  Store(size_t bytes, Slots ring);

  uint8_t* memory() const { return pages_.data(); }
  void add_cache(const SlotParts& parts, int experts, Slots ram, Slots vram);
  ExpertCache& add_layer(int cache, int count, int used);
  const OffloadedLayer& layer(int number) const { return layers_.at(number); }

  Census census(int layer);

  // Counts a step's choices in the traffic, and updates the experts' frequencies.
  void visit(int layer, const Census& census, const Demand& demand);

  void look_ahead(int layer, const ExpertPrediction& prediction);

  // Runs the MoE block `op` with the routed experts `experts` of this layer.
  void mix(const MoeBlock& op, Machine& machine, int layer, const std::vector<int>& experts,
           const ExpertPrediction& prediction, const std::function<void()>& make_room);

  // Runs `op` on the weight chunks from `first_chunk` on, and returns their size in bytes.
  size_t multiply(const Matmul& op, Machine& machine, int first_chunk);

  const uint8_t* take_chunk(int number, Pool& pool, const std::function<void()>& make_room);

  // These three number the experts of all layers consecutively.

  // Returns how many tokens have chosen each expert.
  std::vector<uint64_t> choices() const { return {choices_.begin(), choices_.end()}; }

  // Gives each expert the frequency that it would have if this share of all tokens had chosen it.
  void expect(const std::vector<float>& shares);

  // Starts reading experts into empty slots, between steps. Returns false, and starts nothing, while the
  // last ones are still being read or a GPU's step is being served.
  bool preload(const std::vector<int>& experts);

  // Empties the caches and drops every hold, after a failed read or an abandoned step.
  void recover();

  // Those of the step that is being launched. Only the thread that launches steps uses this pointer.
  std::shared_ptr<const LongSpans> long_spans = std::make_shared<LongSpans>(0);
  std::mutex serving;  // held while another thread than the launching one serves a step
  Traffic traffic;
  WeightChunks chunks;
  Drive drive;

 private:
  std::deque<OffloadedLayer> layers_;
  std::vector<std::pair<ExpertCache*, int>> experts_;  // each with its number in its cache
  std::vector<size_t> first_experts_;                  // by layer
  std::deque<Traffic::Count> choices_;
  std::vector<int> preloading_;
  Prefetcher prefetcher_;
  Reader::Totals read_when_guessing_{};
};

}  // namespace sluice
