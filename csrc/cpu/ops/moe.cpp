// The MoE block. The tokens that chose the same expert form a group. The shared expert's group comes last and
// holds every token. The op has four stages:
//
// 1. Each token is packed into blocks once, and copied to its groups.
// 2. A task multiplies a row block of one group's gate and up matrices, and packs the GLU's output.
// 3. A task multiplies a row block of one group's down matrix. The results overwrite the group's input.
// 4. Each token sums its experts' results in the order of its choices, so threading cannot change the sum.
//
// Tasks are ordered by group and then by row block, so a thread reads whole matrices sequentially. With few
// tokens, stages 1 and 4 are one task each and the threads synchronize only twice. Offloaded experts go
// through stages 2 and 3 in batches, as they arrive from disk.
#include <algorithm>
#include <stdexcept>

#include "ops/activations.h"

namespace sluice {
namespace {

constexpr int kTasksPerThread = 16;  // a target, so that the threads finish at about the same time

enum Part { kGate, kUp, kDown };
constexpr const Stack Experts::* kStacks[] = {&Experts::gate, &Experts::up, &Experts::down};

ExpertBytes bytes_of(const Experts& experts, int number) {
  return {experts.gate.row(number, 0), experts.up.row(number, 0), experts.down.row(number, 0)};
}

// Returns the size of the buffer that holds the tokens' inputs, and later their results.
size_t input_bytes(size_t tokens, int hidden_size) {
  return whole_lines(std::max(Activations::bytes(1, hidden_size),
                              sizeof(float[kBlockRows]) * ceil_divide(hidden_size, kBlockRows))) *
         tokens;
}

// Up to kPassTokens tokens that pass through one expert.
struct Group {
  const Experts* experts;
  int number;
  int count;
  uint8_t *input_memory, *inner_memory;
  ExpertBytes bytes;  // the expert's weights, set when the group joins a batch

  const Stack& stack(Part part) const { return experts->*kStacks[part]; }
  int width() const { return experts->gate.rows; }

  Activations inputs() const {
    return {input_memory, count, experts->gate.columns,
            BlockKinds().include(experts->gate).include(experts->up)};
  }
  // The down matmul's results are laid out as [block of kBlockRows][token][row], so it writes them in place.
  float* output(int token, size_t row) const {
    return reinterpret_cast<float*>(input_memory) + (row / kBlockRows * count + token) * kBlockRows +
           row % kBlockRows;
  }
  Activations inner() const { return {inner_memory, count, width(), BlockKinds().include(experts->down)}; }
};

// A batch of groups that are multiplied together. The routed experts' groups come first.
struct Batch {
  const Group** groups;
  int count = 0, routed_count = 0;

  const Group& operator[](int index) const { return *groups[index]; }
};

// The group that one of a row's expert choices went to, and the row's index in that group.
struct Seat {
  int group, token;
};

// The byte offsets of the parts of the shared scratch memory. The groups come first.
struct Layout {
  Layout(size_t rows, int hidden_size, const ExpertShape& shape) {
    const size_t routed = rows * shape.used, all = routed + rows;
    const size_t groups = shape.count + 1 + all / kPassTokens;
    batch = sizeof(Group) * groups;
    seats = batch + sizeof(Group*) * groups;
    inputs = whole_lines(seats + sizeof(Seat) * all);
    inner = inputs + input_bytes(shape.shared_width ? all : routed, hidden_size);
    end = inner + Activations::bytes(routed, shape.width) + Activations::bytes(rows, shape.shared_width);
  }

  size_t batch, seats, inputs, inner, end;
};

class Groups {
 public:
  Groups(const MoeBlock& op, const Machine& machine) : op_(op), groups_(machine.shared_scratch<Group>()) {
    const Layout layout(op.rows, op.hidden_size(), op.shape());
    batch_ = machine.shared_scratch<const Group*>(layout.batch);
    seats_ = machine.shared_scratch<Seat>(layout.seats);
    free_inputs_ = machine.shared_scratch<uint8_t>(layout.inputs);
    free_inner_ = machine.shared_scratch<uint8_t>(layout.inner);

    const int experts = op.routed.gate.count;
    int tokens[kMaxExperts];
    Seat next[kMaxExperts + 1];  // the last entry is for the shared expert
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
        const int number = rank < op.used ? op.routes.choices[row * op.used + rank]
                           : op.shared    ? experts
                                          : kPadding;
        seats_[row * (op.used + 1) + rank] = number == kPadding ? Seat{kPadding, 0} : take(next[number]);
      }
    }
  }

  const Group& operator[](int index) const { return groups_[index]; }
  Seat seat(size_t row, int rank) const { return seats_[row * (op_.used + 1) + rank]; }

  // Returns a batch of every group, for stacks that hold all their experts in RAM.
  Batch whole_batch() const {
    Batch batch{batch_};
    for (int index = 0; index < routed_count; ++index) {
      add(batch, groups_[index], bytes_of(op_.routed, groups_[index].number));
    }
    return finished(batch, true);
  }

  Batch batch_of(const std::vector<FoundExpert>& experts, bool with_shared) const {
    Batch batch{batch_};
    Group* const end = groups_ + routed_count;
    for (const auto& [number, bytes] : experts) {
      Group* group = std::lower_bound(groups_, end, number,
                                      [](const Group& one, int than) { return one.number < than; });
      for (; group < end && group->number == number; ++group) add(batch, *group, bytes);
    }
    return finished(batch, with_shared);
  }

  int count = 0;
  int routed_count = 0;

 private:
  static void add(Batch& batch, Group& group, const ExpertBytes& bytes) {
    group.bytes = bytes;
    batch.groups[batch.count++] = &group;
  }

  Batch finished(Batch batch, bool with_shared) const {
    batch.routed_count = batch.count;
    for (int index = routed_count; with_shared && index < count; ++index) {
      add(batch, groups_[index], bytes_of(*op_.shared, 0));
    }
    return batch;
  }

  // Adds the groups for an expert's tokens, and returns the first token's `Seat`.
  Seat open(const Experts& experts, int number, int tokens) {
    const Seat first{count, 0};
    for (; tokens > 0; tokens -= kPassTokens) {
      const int size = std::min(tokens, kPassTokens);
      groups_[count++] = {&experts, number, size, free_inputs_, free_inner_, {}};
      free_inputs_ += input_bytes(size, experts.gate.columns);
      free_inner_ += Activations::bytes(size, experts.gate.rows);
    }
    return first;
  }

  static Seat take(Seat& next) {
    const Seat seat = next;
    if (++next.token == kPassTokens) next = {seat.group + 1, 0};
    return seat;
  }

  const MoeBlock& op_;
  Group* groups_;
  const Group** batch_;
  Seat* seats_;
  uint8_t *free_inputs_, *free_inner_;
};

void distribute(const MoeBlock& op, const Groups& groups, Machine& machine) {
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

// A row block of one of a group's matrices.
struct Block {
  const Group& group;
  int row, rows;

  const uint8_t* in(Part part) const { return group.bytes[part] + row * group.stack(part).row_bytes; }

  void multiply(const Kernels& kernels, Part part, const uint8_t* following, float* result) const {
    const Stack& stack = group.stack(part);
    const Activations by = part == kDown ? group.inner() : group.inputs();
    by.multiply(stack, in(part), rows, following, 0, group.count, result);
    if (const float* biases = group.experts->biases[part]) {
      kernels.store(result, biases + static_cast<size_t>(group.number) * stack.rows + row, false,
                    {result, kBlockRows, group.count, rows});
    }
  }
};

// Calls `use(block, next, results)` for each row block of each group's matrix, and the row block after it.
template <class Use>
void for_each_row_block(const Batch& groups, Part part, Machine& machine, const Use& use) {
  if (groups.count == 0) return;
  const auto height = [&](int group) { return groups[group].stack(part).rows; };
  const int wanted = kTasksPerThread * machine.pool.threads();
  int block_rows = kBlockRows;
  while (block_rows > kPanelRows && groups.count * ceil_divide(height(0), block_rows) < wanted)
    block_rows /= 2;
  const int routed_row_blocks = ceil_divide(height(0), block_rows);
  const int shared_row_blocks = ceil_divide(height(groups.count - 1), block_rows);
  const int routed_tasks = groups.routed_count * routed_row_blocks;
  const int tasks = routed_tasks + (groups.count - groups.routed_count) * shared_row_blocks;
  const auto block = [&](int task) {
    const bool shared = task >= routed_tasks;
    const int index = shared ? task - routed_tasks : task,
              row_blocks = shared ? shared_row_blocks : routed_row_blocks;
    const int group = (shared ? groups.routed_count : 0) + index / row_blocks,
              row = index % row_blocks * block_rows;
    return Block{groups[group], row, std::min(block_rows, height(group) - row)};
  };
  machine.pool.run(tasks, [&](int task, int thread) {
    use(block(task), block(std::min(task + 1, tasks - 1)), *machine.thread_scratch<Results>(thread));
  });
}

void gate_and_up(const Batch& groups, Glu glu, Machine& machine) {
  for_each_row_block(groups, kGate, machine, [&](const Block& block, const Block& next, Results& results) {
    const auto& [group, row, rows] = block;
    const Activations inner = group.inner();
    const bool gated = glu != Glu::kSquaredRelu;
    if (gated) {
      block.multiply(machine.kernels, kGate, block.in(kUp), results.first);
      block.multiply(machine.kernels, kUp, next.in(kGate), results.second);
      machine.kernels.store_gated(glu, results.first, results.second,
                                  {results.first, kBlockRows, group.count, rows});
    } else {
      block.multiply(machine.kernels, kUp, next.in(kUp), results.first);
    }
    for (int token = 0; token < group.count; ++token) {
      if (!gated) machine.kernels.squared_relu(results.first + token * kBlockRows, rows);
      inner.write(machine.kernels, token, results.first + token * kBlockRows, rows, {}, row);
    }
  });
}

void down(const Batch& groups, Machine& machine) {
  for_each_row_block(groups, kDown, machine, [&](const Block& block, const Block& next, Results&) {
    block.multiply(machine.kernels, kDown, next.in(kDown), block.group.output(0, block.row));
  });
}

void collect(const MoeBlock& op, const Groups& groups, Machine& machine) {
  const int columns = op.hidden_size();
  for_each_row(machine.pool, op.rows, [&](size_t row, int) {
    for (int rank = 0; rank <= op.used; ++rank) {
      const Seat seat = groups.seat(row, rank);
      if (seat.group == kPadding) continue;
      const float weight = op.routes.weights[row * (op.used + 1) + rank];
      for (int at = 0; at < columns; at += kBlockRows) {
        machine.kernels.add_scaled(groups[seat.group].output(seat.token, at),
                                   std::min(kBlockRows, columns - at), weight, op.out + row * columns + at);
      }
    }
  });
}

}  // namespace

Scratch MoeBlock::scratch(int rows, int hidden_size, const ExpertShape& shape) {
  return {Layout(rows, hidden_size, shape).end,
          std::max(sizeof(Results), Activations::bytes(1, hidden_size))};
}

void MoeBlock::operator()(Machine& machine) const {
  const Groups groups(*this, machine);
  if (groups.count == 0) return;
  distribute(*this, groups, machine);
  const Batch batch = groups.whole_batch();
  gate_and_up(batch, glu, machine);
  down(batch, machine);
  collect(*this, groups, machine);
}

void MoeBlock::in_batches(Machine& machine,
                          const std::function<const std::vector<FoundExpert>&()>& next) const {
  const Groups groups(*this, machine);
  distribute(*this, groups, machine);
  for (bool first = true;; first = false) {
    const std::vector<FoundExpert>& experts = next();
    const Batch batch = groups.batch_of(experts, first);
    gate_and_up(batch, glu, machine);
    down(batch, machine);
    if (experts.empty()) break;
  }
  collect(*this, groups, machine);
}

}  // namespace sluice
