#include "offload/cache.h"

#include <cstring>

namespace sluice {
namespace {

// Gives the even rows of two matrices, which were read as one, to the first and the odd rows to the second.
void deal_rows(uint8_t* first, uint8_t* second, size_t bytes, int rows, uint8_t* scratch, Pool& pool) {
  copy(scratch, first, bytes, pool);
  copy(scratch + bytes, second, bytes, pool);
  const size_t row_bytes = 2 * bytes / rows;
  for_each_row(pool, rows, [&](int row, int) {
    std::memcpy((row % 2 ? second : first) + row / 2 * row_bytes, scratch + row * row_bytes, row_bytes);
  });
}

}  // namespace

constexpr float kDuplicateFrequency =
    -1;  // RAM ranks an expert that is also in VRAM lowest, so that the tiers hold different experts

ExpertCache::ExpertCache(Drive& drive, uint8_t* memory, const SlotParts& slot_parts, int experts, Slots ram,
                         Slots vram)
    : parts(slot_parts),
      drive_(drive),
      memory_(memory),
      ram_(ram, experts),
      vram_(vram, experts),
      frequency_(experts),
      landings_(std::make_unique<Landing[]>(ram.count)) {}

void ExpertCache::set_frequency(int expert, float frequency) {
  frequency_[expert] = frequency;
  vram_.set_frequency(expert, frequency);
  ram_.set_frequency(expert, vram_.has(expert) ? kDuplicateFrequency : frequency);
}

bool ExpertCache::hold_in_ram(int expert, float frequency) {
  if (ram_slots() == 0) return true;
  if (!ram_.has(expert)) {
    const int slot = ram_.coldest_below(frequency);
    if (slot == kNone) return false;
    ram_.assign(slot, expert);
    set_frequency(expert, frequency_[expert]);
    std::vector<Read> reads;
    for (int part = 0; part < kExpertMatrices; ++part)
      sources_[expert][part].list_reads(buffer(expert, part), reads);
    drive_.start(landings_[slot], reads);
  }
  ram_.hold(expert);
  return true;
}

void ExpertCache::release_from_ram(int expert) {
  if (ram_slots() > 0) ram_.release(expert);
}

void ExpertCache::preload(int expert) {
  if (tier(expert) == kDisk && hold_in_ram(expert, kDuplicateFrequency)) release_from_ram(expert);
}

bool ExpertCache::has_landed(int expert) const {
  return ram_slots() == 0 || (ram_.has(expert) && landings_[ram_.slot_of(expert)].arrival.landed());
}

ExpertBytes ExpertCache::await(int expert, Pool& pool) {
  const bool fresh = ram_slots() > 0 && drive_.await(landings_[ram_.slot_of(expert)]);
  uint8_t* const scratch = memory_ + ram_.slots.at(ram_slots());
  uint8_t* bytes[kExpertMatrices];
  for (int part = 0; part < kExpertMatrices; ++part) {
    const Source& source = sources_[expert][part];
    if (fresh) source.complete(buffer(expert, part), scratch, pool, drive_);
    bytes[part] = ram_slots() > 0 ? buffer(expert, part) + source.lead() : memory_ + source.extent.offset;
  }
  if (const int rows = sources_[expert][0].paired_rows; fresh && rows) {
    deal_rows(bytes[0], bytes[1], parts[0].bytes, rows, scratch, pool);
  }
  return {bytes[0], bytes[1], bytes[2]};
}

size_t ExpertCache::stored_bytes(int expert) const {
  const auto& [gate, up, down] = sources_[expert];
  return gate.stored_bytes() + up.stored_bytes() + down.stored_bytes();
}

size_t ExpertCache::ram_end(int expert) const {
  if (ram_slots() > 0) return ram_.slots.at(ram_.slot_of(expert) + 1);
  return sources_[expert].back().extent.offset + parts.back().bytes;
}

std::optional<size_t> ExpertCache::hold_in_vram(int expert) {
  if (!vram_.has(expert)) {
    const int slot = vram_.coldest_below(frequency_[expert]);
    if (slot == kNone) return {};
    const int evicted = vram_.owner(slot);
    vram_.assign(slot, expert);
    set_frequency(expert, frequency_[expert]);
    if (evicted != kNone) set_frequency(evicted, frequency_[evicted]);
  }
  vram_.hold(expert);
  return vram_.slots.at(vram_.slot_of(expert));
}

void ExpertCache::clear() {
  ram_.clear();
  vram_.clear();
}

uint8_t* ExpertCache::buffer(int expert, int part) const {
  return memory_ + ram_.slots.at(ram_.slot_of(expert)) + parts[part].ram_at;
}

}  // namespace sluice
