#include "offload/cache_warmer.h"

#include <utility>

#include "compiler.h"

namespace sluice {
namespace {

constexpr size_t kThreadBytes = 1536 << 10;  // about what a core keeps in its L2, or in its share of the L3
constexpr size_t kRunBytes = 2048;           // a thread looks for the GPU's post after each such run
constexpr size_t kLikelyWarmed = 2;          // the experts that a usual wait has time for

}  // namespace

void CacheWarmer::warm(const OffloadedLayer& layer, const HostQueue& queue, Pool& pool) {
  ExpertCache& cache = *layer.cache;
  if (std::exchange(layer_, nullptr) != &layer) experts_.clear();
  const auto in_vram = [&](int expert) { return cache.tier(layer.first + expert) == kVram; };
  experts_.erase(std::remove_if(experts_.begin(), experts_.end(), in_vram), experts_.end());
  if (experts_.empty()) return;
  std::vector<ExpertBytes> found;
  for (const int expert : experts_) found.push_back(cache.await(layer.first + expert, pool));
  experts_.resize(std::min(experts_.size(), kLikelyWarmed));

  // Every thread takes a slice of each matrix, so that the likeliest expert is complete first.
  const size_t slices = pool.threads();
  pool.run(pool.threads(), [&](size_t slice, int) {
    size_t done = 0;
    for (const ExpertBytes& bytes : found) {
      for (int part = 0; part < kExpertMatrices; ++part) {
        const size_t size = cache.parts[part].bytes, end = size * (slice + 1) / slices;
        for (size_t at = size * slice / slices; at < end; done += kRunBytes) {
          if (queue.has_post() || done >= kThreadBytes) return;
          for (const size_t stop = std::min(end, at + kRunBytes); at < stop; at += kCacheLine) {
            SLUICE_PREFETCH_L2(bytes[part] + at);
          }
        }
      }
    }
  });
}

}  // namespace sluice
