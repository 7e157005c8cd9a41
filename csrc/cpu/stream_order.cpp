#include "stream_order.h"

#include "processor.h"

namespace sluice {
namespace {

constexpr int kPages = 8, kPartLines = kPageLines / kPages;

// The farthest page has its first part prefetched and the nearest its last, so each is fetched in order.
StreamOrder across_pages() {
  StreamOrder order{};
  for (int index = 0; index < 2 * kPageLines; ++index) {
    const int line = index % kPageLines, page = 1 + line % kPages;
    const int wanted = page * kPageLines + (kPages - page) * kPartLines + line / kPages;
    order.shifts[index] = (wanted - line) * kCacheLine - kStreamDistance;
  }
  return order;
}

}  // namespace

const StreamOrder stream_order = is_intel() ? across_pages() : StreamOrder{};

}  // namespace sluice
