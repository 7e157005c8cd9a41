// The sparse SwiGLU MLP, in which each token uses only some of the neurons.
//
// With one token, a task takes a group of neurons, chooses among them, reads the chosen rows of all three
// matrices and writes a partial output. Several tokens together need most rows, so a task first multiplies a
// whole group of gate and up and records each token's choices; a later task computes one span of output
// columns for some tokens. Either way a token sums its groups in order, so the results are bit-identical.
#include "ops/sparse.h"

#include "compiler.h"
#include "ops/activations.h"

namespace sluice {
namespace {

static_assert(kGroupNeurons <= kBlockRows);
constexpr int kMaxMixTokens = 24;  // the most tokens that share one task's read of the down matrix
constexpr int kSumFloats = kSpanColumns + kSpanColumns / kBlockColumns;
constexpr int kPartialsAhead = 2;  // partial outputs to prefetch, since other cores have just written them

void prefetch(const void* first, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine)
    SLUICE_PREFETCH_L2(static_cast<const uint8_t*>(first) + at);
}

// The neurons that one token uses in one group, and their activations.
struct alignas(kCacheLine) Choice {
  float weights[kGroupNeurons];
  uint8_t neurons[kGroupNeurons];
  int count;
};

// The addresses of chosen rows, in the order in which they are read.
class RowList {
 public:
  // The last row is repeated to fill a strip.
  Scattered add(const uint8_t* matrix, size_t row_bytes, int columns, int group, const Choice& choice) {
    const Scattered added{end_, row_bytes, choice.count, columns};
    for (int i = 0; i < ceil_divide(choice.count, kRowsAhead) * kRowsAhead; ++i)
      *end_++ = matrix + (group * kGroupNeurons + choice.neurons[std::min(i, choice.count - 1)]) * row_bytes;
    std::fill_n(end_, kSpareRows, end_[-1]);
    return added;
  }

 private:
  const uint8_t* rows_[3 * kGroupNeurons + kSpareRows];
  const uint8_t** end_ = rows_;
};

class Work {
 public:
  Work(const SparseMlp& op, Machine& machine)
      : op_(op),
        machine_(machine),
        kernels_(machine.kernels),
        columns_(op.gate.columns),
        groups_(ceil_divide(op.gate.rows, kGroupNeurons)),
        spans_(ceil_divide(columns_, kSpanColumns)),
        inputs_(machine.shared_scratch<void>(), op.tokens, columns_,
                BlockKinds().include(op.gate).include(op.up)),
        after_inputs_(whole_lines(Activations::bytes(op.tokens, columns_))) {
    for_each_row(machine.pool, op.tokens, [&](int token, int) {
      inputs_.write(kernels_, token, op.x + static_cast<size_t>(token) * columns_, columns_, op.norm);
    });
  }

  void for_one_token() const {
    const size_t stride = spans_ * kSumFloats;
    float* partials = machine_.shared_scratch<float>(after_inputs_);
    machine_.pool.run(groups_, [&](int group, int) {
      Choice choice;
      choose(0, group, choice);
      RowList list;
      const Scattered gate = list.add(op_.gate.data, op_.gate.row_bytes, columns_, group, choice);
      const Scattered up = list.add(op_.up.data, op_.up.row_bytes, columns_, group, choice);
      const Scattered down = add_down(list, group, choice);
      for (int row = 0; row < kRowsAhead; ++row) prefetch(gate.rows[row], gate.row_bytes);
      float gates[kGroupNeurons], ups[kGroupNeurons];
      op_.gate.format->multiply_scattered(gate, inputs_.from(0, *op_.gate.format), gates);
      op_.up.format->multiply_scattered(up, inputs_.from(0, *op_.up.format), ups);
      kernels_.store_gated(Glu::kSwiGlu, gates, ups, {choice.weights, 0, 1, choice.count});
      kernels_.mix_neurons(down, op_.down_bits, choice.weights, 0, spans_, partials + group * stride);
    });
    machine_.pool.run(spans_, [&](int span, int) {
      const float* own = partials + span * kSpanColumns;
      for (int group = 0; group < groups_; ++group) {
        prefetch(own + std::min(group + kPartialsAhead, groups_ - 1) * stride, kSpanColumns * sizeof(float));
        add_span(own + group * stride, 0, span);
      }
    });
  }

  void for_several_tokens() const {
    Choice* choices = machine_.shared_scratch<Choice>(after_inputs_);
    machine_.pool.run(groups_ * ceil_divide(op_.tokens, kPassTokens), [&](int task, int thread) {
      const int group = task % groups_, first = task / groups_ * kPassTokens;
      open(group, first, std::min(kPassTokens, op_.tokens - first), *machine_.thread_scratch<Results>(thread),
           choices + static_cast<size_t>(group) * op_.tokens + first);
    });
    const int tile = std::clamp(op_.tokens * spans_ / (2 * machine_.pool.threads()), 1, kMaxMixTokens);
    const int tiles = ceil_divide(op_.tokens, tile);
    machine_.pool.run(spans_ * tiles, [&](int task, int) {
      const int span = task / tiles, first = task % tiles * tile;
      for (int group = 0; group < groups_; ++group) {
        for (int token = first; token < std::min(op_.tokens, first + tile); ++token) {
          const Choice& choice = choices[static_cast<size_t>(group) * op_.tokens + token];
          RowList list;
          alignas(kCacheLine) float sums[kSumFloats];
          kernels_.mix_neurons(add_down(list, group, choice), op_.down_bits, choice.weights, span, 1, sums);
          add_span(sums, token, span);
        }
      }
    });
  }

 private:
  int size_of(int group) const { return std::min(kGroupNeurons, op_.gate.rows - group * kGroupNeurons); }

  void choose(size_t token, int group, Choice& choice) const {
    const int first = group * kGroupNeurons;
    choice.count = kernels_.choose_neurons(op_.guesses + token * op_.gate.rows + first, op_.floors + first,
                                           size_of(group), op_.kept, choice.neurons);
  }

  void open(int group, int first_token, int tokens, Results& results, Choice* choices) const {
    const int row = group * kGroupNeurons, size = size_of(group);
    const uint8_t *gate = op_.gate.row(0, row), *up = op_.up.row(0, row);
    inputs_.multiply(op_.gate, gate, size, up, first_token, tokens, results.first);
    inputs_.multiply(op_.up, up, size, op_.gate.row(0, row + size), first_token, tokens, results.second);
    kernels_.store_gated(Glu::kSwiGlu, results.first, results.second,
                         {results.first, kBlockRows, tokens, size});
    for (int token = 0; token < tokens; ++token) {
      Choice& choice = choices[token];
      choose(first_token + token, group, choice);
      for (int i = 0; i < choice.count; ++i)
        choice.weights[i] = results.first[token * kBlockRows + choice.neurons[i]];
    }
  }

  Scattered add_down(RowList& list, int group, const Choice& choice) const {
    return list.add(op_.down, op_.down_row_bytes, columns_, group, choice);
  }

  void add_span(const float* sums, size_t token, int span) const {
    const int first = span * kSpanColumns;
    kernels_.add_scaled(sums, std::min(kSpanColumns, columns_ - first), 1,
                        op_.out + token * columns_ + first);
  }

  const SparseMlp& op_;
  Machine& machine_;
  const Kernels& kernels_;
  int columns_, groups_, spans_;
  Activations inputs_;
  size_t after_inputs_;
};

}  // namespace

Scratch SparseMlp::scratch(int tokens, int hidden_size, int width) {
  const size_t partial = ceil_divide(hidden_size, kSpanColumns) * kSumFloats * sizeof(float);
  const size_t of_group = std::max(partial, tokens * sizeof(Choice));
  return {whole_lines(Activations::bytes(tokens, hidden_size)) + ceil_divide(width, kGroupNeurons) * of_group,
          sizeof(Results)};
}

void SparseMlp::operator()(Machine& machine) const {
  const Work work(*this, machine);
  tokens == 1 ? work.for_one_token() : work.for_several_tokens();
}

}  // namespace sluice
