#include "store/supplier.h"

#include <utility>

namespace sluice {
namespace {

constexpr double kTokensPerRead = 3;  // that a core multiplies by weights in the time it takes to read them

double cpu_work(int tokens) { return std::max(1.0, tokens / kTokensPerRead); }

}  // namespace

void Supplier::mix(const Mixture& op, Machine& machine, int number, const int32_t* outlook, int most_moved) {
  const StoredLayer& layer = store_.layer(number);
  ExpertCache& cache = *layer.cache;
  const Census census = store_.census(number);
  release(in_use_);
  link.await_post();
  const Demand demand(layer, op.routes.choices, op.rows);
  store_.visit(number, census, demand);

  link.open_load(layer.count, 1);
  std::vector<int> movable, computed;
  double other_work = 0;
  for (const int expert : demand.experts) {
    if (census.tiers[expert] == kVram) {
      place(layer, expert);
    } else if (census.tiers[expert] == kRam) {
      movable.push_back(expert);
    } else {
      computed.push_back(expert);
      other_work += cpu_work(demand.tokens[expert]);
    }
  }
  const auto worth = [&](int expert) {
    return std::pair(demand.tokens[expert], cache.heat(layer.first + expert));
  };
  std::stable_sort(movable.begin(), movable.end(), [&](int a, int b) { return worth(a) > worth(b); });
  size_t bay_at = bays_.at(0);
  const auto move = [&](int expert) {
    cache.hold_in_ram(layer.first + expert);
    carry(layer, {expert, cache.await(layer.first + expert)}, bay_at, machine.pool);
  };
  const auto unpinned = std::stable_partition(movable.begin(), movable.end(), [&](int expert) {
    return !link.pinned.staging || cache.ram_end(layer.first + expert) <= link.pinned.store_bytes;
  });
  for (auto expert = unpinned; expert != movable.end(); ++expert) {
    if (expert == unpinned && cache.vram_slot_bytes() <= link.pinned.staging_bytes &&
        cache.deserves_vram(layer.first + *expert)) {
      move(*expert);
      --most_moved;
    } else {
      computed.push_back(*expert);
      other_work += cpu_work(demand.tokens[*expert]);
    }
  }
  movable.erase(unpinned, movable.end());
  const int moved = std::min(most_moved, count_moved(movable, demand, other_work));
  std::for_each(movable.begin(), movable.begin() + moved, move);
  link.supply();

  computed.insert(computed.end(), movable.begin() + moved, movable.end());
  for (int32_t* choice = op.routes.choices; choice < op.routes.choices + op.rows * op.used; ++choice) {
    if (*choice != kPadding && link.places[*choice] != kPadding) *choice = kPadding;
  }
  std::fill_n(op.out, op.rows * op.hidden_size(), 0.f);
  store_.mix(op, machine, number, computed, {outlook, op.rows}, [this] { link.drain(); });
  store_.traffic.computed_bytes += computed.size() * cache.expert_bytes();
  link.answer();
}

void Supplier::multiply(const Product& op, Machine& machine, int first_piece) {
  link.await_post();
  store_.traffic.computed_bytes += store_.multiply(op, machine, first_piece);
  link.answer();
}

void Supplier::stream_experts(int number, const int32_t* choices, const Stream& stream, Pool& pool) {
  const StoredLayer& layer = store_.layer(number);
  const Census census = store_.census(number);
  const auto await_demand = [&] {
    link.await_post();
    const Demand demand(layer, choices, stream.rows);
    store_.visit(number, census, demand);
    link.answer();
    return demand;
  };
  std::optional<Demand> demand;
  if (stream.blind_loads == 0) demand = await_demand();
  std::vector<int> missing;
  for (int expert = 0; expert < layer.count; ++expert) {
    if (census.tiers[expert] != kVram && (!demand || demand->tokens[expert] > 0)) missing.push_back(expert);
  }
  Feed feed(layer, missing, [this] { link.drain(); });

  // The first load is copied while the layer before may still run, so it must spare that layer's slots.
  Held earlier = std::exchange(in_use_, {});
  for (int load = 0; load < stream.loads; ++load) {
    if (!demand && load == stream.blind_loads) feed.keep_only(demand.emplace(await_demand()));
    link.open_load(layer.count, link.pinned.load_orders);
    for (int expert = 0; load == 0 && expert < layer.count; ++expert) {
      if (census.tiers[expert] == kVram) place(layer, expert);
    }
    size_t bay_at = bays_.at((stream.first_bay + load) % bays_.count);
    for (int count = ceil_divide(feed.left(), stream.loads - load); count > 0; --count) {
      carry(layer, feed.take(), bay_at, pool);
    }
    link.supply();
    release(earlier);
  }
}

void Supplier::stream_pieces(int first_piece, int count, int first_bay, Pool& pool) {
  for (int index = 0; index < count; ++index) {
    const int number = first_piece + index;
    link.open_load(0, link.pinned.load_orders);
    const uint8_t* bytes = store_.take_piece(number, [this] { link.drain(); });
    link.move(bytes, store_.pieces[number].bytes, bays_.at((first_bay + index) % bays_.count), pool);
    link.after_taking([this, number] { store_.pieces.release(number); });
    link.supply();
  }
}

void Supplier::rest() {
  if (link.gpu_gave_up()) {
    link.reset();
  } else {
    link.drain();
  }
  release(in_use_);
}

// Gives the GPU an expert in the cache, if it has a slot there or deserves one.
bool Supplier::place(const StoredLayer& layer, int expert) {
  const std::optional<size_t> slot_at = layer.cache->hold_in_vram(layer.first + expert);
  if (!slot_at) return false;
  in_use_.emplace_back(layer.cache, layer.first + expert);
  link.places[expert] = static_cast<int32_t>(*slot_at / kPlaceBytes);
  return true;
}

// Moves an expert that is held in RAM to the cache, or else to the bay.
void Supplier::carry(const StoredLayer& layer, const FoundExpert& found, size_t& bay_at, Pool& pool) {
  ExpertCache& cache = *layer.cache;
  if (!place(layer, found.number)) {
    link.places[found.number] = static_cast<int32_t>(bay_at / kPlaceBytes);
    bay_at += cache.vram_slot_bytes();
  }
  for (int part = 0; part < kExpertMatrices; ++part) {
    const size_t vram_at = link.places[found.number] * kPlaceBytes + cache.parts[part].vram_at;
    link.move(found.bytes[part], cache.parts[part].bytes, vram_at, pool);
  }
  link.after_taking([&cache, expert = layer.first + found.number] { cache.release_from_ram(expert); });
}

// How many of the first candidates to move, so that PCIe and the CPU finish together.
int Supplier::count_moved(const std::vector<int>& candidates, const Demand& demand, double other_work) {
  double lead = other_work;  // how much sooner PCIe would finish
  for (const int expert : candidates) lead += cpu_work(demand.tokens[expert]);
  int moved = 0;
  for (const int expert : candidates) {
    const double step = cpu_work(demand.tokens[expert]) + move_cost_;
    if (lead < step) {
      owed_moves_ += lead / step;
      if (owed_moves_ >= 1) --owed_moves_, ++moved;
      break;
    }
    lead -= step;
    ++moved;
  }
  return moved;
}

void Supplier::release(Held& held) {
  for (const auto& [cache, expert] : held) cache->release_from_vram(expert);
  held.clear();
}

}  // namespace sluice
