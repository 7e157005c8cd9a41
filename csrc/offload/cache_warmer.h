// Prefetches predicted experts from RAM into the CPU's caches, while the CPU would otherwise wait for the
// GPU.
#pragma once

#include "offload/host_queue.h"

namespace sluice {

class CacheWarmer {
 public:
  // Notes the predicted choices of a layer, all of whose experts are in RAM.
  void expect(const OffloadedLayer& layer, const int32_t* choices, int rows) {
    layer_ = &layer;
    experts_ = Demand(layer, choices, rows).experts;
  }

  // Prefetches the likeliest of the layer's experts that VRAM lacks, until the GPU posts or the caches are
  // full.
  void warm(const OffloadedLayer& layer, const HostQueue& queue, Pool& pool);

  // This does not ask how far `warm` really got, so that no result depends on the clock.
  bool has_warmed(int expert) const { return std::count(experts_.begin(), experts_.end(), expert) > 0; }

 private:
  const OffloadedLayer* layer_ = nullptr;
  std::vector<int> experts_;  // those that are expected, and after `warm` the likeliest
};

}  // namespace sluice
