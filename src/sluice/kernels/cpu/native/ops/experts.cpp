// A mixture of experts. The tokens that chose the same expert form a group, and the shared expert's group,
// which is last, has every token. Then the pool runs three times:
//
// 1. Each token is laid out in blocks once, and copied to its groups. A few tokens need no second thread.
// 2. A task is a band of one group's gate and up matrices. It leaves SwiGLU's output in blocks.
// 3. A task is a band of the output. It goes through the groups in order and adds that band of each one's
//    down matrix, so a token's sum is in the order of its experts' numbers, whatever the threads do.
#include <algorithm>
#include <stdexcept>

#include "ops/activations.h"

namespace sluice {
namespace {

constexpr int kTasksPerThread = 4;  // wanted, so that threads finish together

// Up to kPassTokens tokens that pass through one expert.
struct Group {
  const Experts* experts;
  int number;
  int count;
  Visit* visits;
  uint8_t *input_memory, *inner_memory;

  int width() const { return experts->gate.rows; }

  Activations inputs() const {
    return {input_memory, count, experts->gate.columns,
            BlockKinds().include(experts->gate).include(experts->up)};
  }
  Activations inner() const { return {inner_memory, count, width(), BlockKinds().include(experts->down)}; }
};

// Where a row's choice went.
struct Seat {
  int group, token;
};

// The offsets of the parts of the shared scratch memory. The groups come first.
struct Layout {
  Layout(size_t rows, int hidden_size, const ExpertShape& shape) {
    const size_t routed = rows * shape.used, all = routed + rows;
    seats = sizeof(Group) * (shape.count + 1 + all / kPassTokens);
    visits = seats + sizeof(Seat) * all;
    inputs = whole_lines(visits + sizeof(Visit) * all);
    inner = inputs + Activations::bytes(shape.shared_width ? all : routed, hidden_size);
    end = inner + Activations::bytes(routed, shape.width) + Activations::bytes(rows, shape.shared_width);
  }

  size_t seats, visits, inputs, inner, end;
};

class Groups {
 public:
  Groups(const Mixture& op, const Machine& machine) : op_(op), groups_(machine.shared_scratch<Group>()) {
    const Layout layout(op.rows, op.hidden_size(), op.shape());
    seats_ = machine.shared_scratch<Seat>(layout.seats);
    free_visits_ = machine.shared_scratch<Visit>(layout.visits);
    free_inputs_ = machine.shared_scratch<uint8_t>(layout.inputs);
    free_inner_ = machine.shared_scratch<uint8_t>(layout.inner);

    const int experts = op.routed.gate.count;
    int tokens[kMaxExperts];
    Seat next[kMaxExperts + 1];  // the last is the shared expert's
    std::fill_n(tokens, experts, 0);
    for (int at = 0; at < op.rows * op.used; ++at) {
      const int32_t number = op.routes.choices[at];
      if (number == kPadding) continue;
      if (number < 0 || number >= experts) {
        throw std::out_of_range("expert " + std::to_string(number) + " is not among the " +
                                std::to_string(experts));
      }
      ++tokens[number];
    }
    for (int number = 0; number < experts; ++number) next[number] = open(op.routed, number, tokens[number]);
    routed_count = count;
    if (op.shared) next[experts] = open(*op.shared, 0, op.rows);

    for (int row = 0; row < op.rows; ++row) {
      for (int rank = 0; rank <= op.used; ++rank) {
        const int at = row * (op.used + 1) + rank;
        const int number = rank < op.used ? op.routes.choices[row * op.used + rank]
                           : op.shared    ? experts
                                          : kPadding;
        seats_[at] =
            number == kPadding ? Seat{kPadding, 0} : take(next[number], {row, op.routes.weights[at]});
      }
    }
  }

  const Group& operator[](int index) const { return groups_[index]; }
  Seat seat(size_t row, int rank) const { return seats_[row * (op_.used + 1) + rank]; }

  int count = 0;
  int routed_count = 0;

 private:
  // Adds groups for an expert's tokens, and returns their first seat.
  Seat open(const Experts& experts, int number, int tokens) {
    const Seat first{count, 0};
    for (; tokens > 0; tokens -= kPassTokens) {
      const int size = std::min(tokens, kPassTokens);
      groups_[count++] = {&experts, number, size, free_visits_, free_inputs_, free_inner_};
      free_visits_ += size;
      free_inputs_ += Activations::bytes(size, experts.gate.columns);
      free_inner_ += Activations::bytes(size, experts.gate.rows);
    }
    return first;
  }

  Seat take(Seat& next, Visit visit) {
    const Seat seat = next;
    groups_[seat.group].visits[seat.token] = visit;
    if (++next.token == kPassTokens) next = {seat.group + 1, 0};
    return seat;
  }

  const Mixture& op_;
  Group* groups_;
  Seat* seats_;
  Visit* free_visits_;
  uint8_t *free_inputs_, *free_inner_;
};

void distribute(const Mixture& op, const Groups& groups, Machine& machine) {
  const int columns = op.hidden_size();
  BlockKinds kinds = BlockKinds().include(op.routed.gate).include(op.routed.up);
  if (op.shared) kinds.include(op.shared->gate).include(op.shared->up);
  for_each_row(machine.pool, op.rows, [&](size_t row, int thread) {
    const Activations single(machine.thread_scratch<void>(thread), 1, columns, kinds);
    single.write(machine.kernels, 0, op.routes.inputs + row * columns, columns);
    for (int rank = 0; rank <= op.used; ++rank) {
      const Seat seat = groups.seat(row, rank);
      if (seat.group != kPadding) groups[seat.group].inputs().copy(seat.token, single);
    }
  });
}

void gate_and_up(const Groups& groups, Machine& machine) {
  const int wanted = ceil_divide(kTasksPerThread * machine.pool.threads(), groups.count);
  const int band_rows = rows_per_band(groups[0].width(), wanted);
  const int routed_bands = ceil_divide(groups[0].width(), band_rows);
  const int shared_bands = ceil_divide(groups[groups.count - 1].width(), band_rows);
  const int routed_tasks = groups.routed_count * routed_bands;
  const int tasks = routed_tasks + (groups.count - groups.routed_count) * shared_bands;
  const auto locate = [&](int task) -> std::pair<const Group&, int> {
    if (task < routed_tasks) return {groups[task / routed_bands], task % routed_bands * band_rows};
    task -= routed_tasks;
    return {groups[groups.routed_count + task / shared_bands], task % shared_bands * band_rows};
  };

  machine.pool.run(tasks, [&](int task, int thread) {
    const auto [group, row] = locate(task);
    const auto [next, next_row] = locate(std::min(task + 1, tasks - 1));
    const Experts& experts = *group.experts;
    Results& results = *machine.thread_scratch<Results>(thread);
    const Activations inputs = group.inputs(), inner = group.inner();
    inputs.multiply(experts.gate, group.number, row, band_rows, experts.up.row(group.number, row),
                    results.first);
    inputs.multiply(experts.up, group.number, row, band_rows, next.experts->gate.row(next.number, next_row),
                    results.second);

    const int rows = std::min(band_rows, group.width() - row);
    machine.kernels.store_gated(results.first, results.second, {results.first, kBandRows, group.count, rows});
    for (int token = 0; token < group.count; ++token) {
      inner.write(machine.kernels, token, results.first + token * kBandRows, rows, {}, row);
    }
  });
}

void down(const Mixture& op, const Groups& groups, Machine& machine) {
  const int height = op.hidden_size();
  const int band_rows = rows_per_band(height, kTasksPerThread * machine.pool.threads());
  machine.pool.run(ceil_divide(height, band_rows), [&](int band, int thread) {
    const int row = band * band_rows, rows = std::min(band_rows, height - row);
    float* result = machine.thread_scratch<Results>(thread)->first;
    for (int index = 0; index < groups.count; ++index) {
      const Group &group = groups[index], &next = groups[(index + 1) % groups.count];
      const uint8_t* following =
          next.experts->down.row(next.number, index + 1 < groups.count ? row : row + rows);
      group.inner().multiply(group.experts->down, group.number, row, rows, following, result);
      machine.kernels.add_weighted(result, group.visits,
                                   {op.out + row, static_cast<size_t>(height), group.count, rows});
    }
  });
}

}  // namespace

Scratch Mixture::scratch(int rows, int hidden_size, const ExpertShape& shape) {
  return {Layout(rows, hidden_size, shape).end,
          std::max(sizeof(Results), Activations::bytes(1, hidden_size))};
}

void Mixture::operator()(Machine& machine) const {
  const Groups groups(*this, machine);
  if (groups.count == 0) return;
  distribute(*this, groups, machine);
  gate_and_up(groups, machine);
  down(*this, groups, machine);
}

}  // namespace sluice
