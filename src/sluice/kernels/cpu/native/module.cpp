// The Python bindings. Tensors arrive as addresses, which backend.py has checked and keeps alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

#include "ops/ops.h"

namespace nb = nanobind;

namespace sluice {
namespace {

using Address = uintptr_t;
using NormArgument = std::pair<Address, float>;
using MatrixArgument = std::tuple<std::string, Address, size_t, int, int>;
using StepArgument = std::tuple<Address, int, Address, int, Address, int, Address>;

// Converts to whichever pointer a field wants.
struct At {
  Address address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

Norm to_norm(const NormArgument& norm) { return {At{norm.first}, norm.second}; }

Step to_step(const StepArgument& step) {
  const auto [rows, row_count, spans, span_count, outputs, output_count, pages] = step;
  return {At{rows}, row_count, At{spans}, span_count, At{outputs}, output_count, At{pages}};
}

Matrix to_matrix(const Kernels& kernels, const MatrixArgument& matrix) {
  const auto& [format, data, row_bytes, rows, columns] = matrix;
  return {&find_format(kernels, format), At{data}, row_bytes, rows, columns};
}

Scratch scratch_for(int threads, int rows, int width, int vocabulary) {
  Scratch most{};
  for (Scratch need :
       {Product::scratch(rows, width), Attention::scratch(threads), Sample::scratch(vocabulary)}) {
    most = {std::max(most.shared, need.shared), std::max(most.per_thread, need.per_thread)};
  }
  return most;
}

struct Recording {
  explicit Recording(const std::string& isa) : kernels(find_kernels(isa)) {}

  const Kernels& kernels;
  std::vector<std::function<void(Machine&)>> calls;
};

// A machine that runs one recording at a time, until it is closed.
class Player {
 public:
  Player(const std::string& isa, int threads, int rows, int width, int vocabulary)
      : machine_(std::in_place, find_kernels(isa), threads, scratch_for(threads, rows, width, vocabulary)) {}

  void replay(const Recording& recording) {
    std::lock_guard lock(mutex_);
    if (!machine_) throw std::runtime_error("the CPU back end is closed");
    for (const auto& call : recording.calls) call(*machine_);
  }

  void close() {
    std::lock_guard lock(mutex_);
    machine_.reset();
  }

 private:
  std::mutex mutex_;
  std::optional<Machine> machine_;
};

// An interpreter that is exiting ends a daemon thread, when it asks for the GIL, by unwinding its stack.
// That would abort the process in the binding layer, so such a thread is parked until the process ends.
class ReleasedGil {
 public:
  ~ReleasedGil() noexcept(false) {
    struct Park {
      bool unwinding = true;
      ~Park() {
        while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
      }
    } park;
    PyEval_RestoreThread(state_);
    park.unwinding = false;
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

nb::ndarray<nb::numpy, uint8_t> allocate(size_t bytes) {
  auto pages = std::make_unique<Pages>(bytes);
  const nb::capsule owner(pages.get(), [](void* held) noexcept { delete static_cast<Pages*>(held); });
  return {pages.release()->data(), {bytes}, owner};
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_sets()) names.emplace_back(set.name);
  return names;
}

void bind_recording(nb::module_& module) {
  nb::class_<Recording>(module, "Recording")
      .def(nb::init<const std::string&>())
      .def("interleave",
           [](Recording& self, const MatrixArgument& matrix, Address out) {
             self.calls.push_back(Interleave{to_matrix(self.kernels, matrix), At{out}});
           })
      .def("embed",
           [](Recording& self, const MatrixArgument& table, const StepArgument& step, Address last,
              Address out, float scale) {
             self.calls.push_back(
                 Embed{to_matrix(self.kernels, table), to_step(step), At{last}, At{out}, scale});
           })
      .def("gather",
           [](Recording& self, Address x, int columns, const StepArgument& step, Address out) {
             self.calls.push_back(Gather{At{x}, columns, to_step(step), At{out}});
           })
      .def("product",
           [](Recording& self, Address x, int tokens, const NormArgument& norm,
              const std::vector<MatrixArgument>& matrices, Address bias, bool accumulate, bool gated,
              Address out) {
             Product op{At{x}, tokens, to_norm(norm), {}, At{bias}, accumulate, gated, At{out}};
             for (const MatrixArgument& matrix : matrices)
               op.matrices.push_back(to_matrix(self.kernels, matrix));
             self.calls.push_back(std::move(op));
           })
      .def("attention",
           [](Recording& self, Address qkv, int heads, int kv_heads, int head_size, float scale,
              Address rotary, int pairs, const NormArgument& query_norm, const NormArgument& key_norm,
              int window, Address cache, const StepArgument& step, Address out) {
             self.calls.push_back(Attention{At{qkv}, heads, kv_heads, head_size, scale, At{rotary}, pairs,
                                            to_norm(query_norm), to_norm(key_norm), window, At{cache},
                                            to_step(step), At{out}});
           })
      .def("sample",
           [](Recording& self, Address logits, int vocabulary, const StepArgument& step, Address settings,
              Address seeds, Address bias, Address counts, Address last, Address masks, Address out) {
             self.calls.push_back(Sample{At{logits}, vocabulary, to_step(step), At{settings}, At{seeds},
                                         At{bias}, At{counts}, At{last}, At{masks}, At{out}});
           })
      .def("signal", [](Recording& self, Address flags) { self.calls.push_back(Signal{At{flags}}); })
      .def("wait", [](Recording& self, Address flags, double timeout_seconds) {
        self.calls.push_back(Wait{At{flags}, timeout_seconds});
      });
}

}  // namespace
}  // namespace sluice

NB_MODULE(_native, module) {
  using namespace sluice;
  using WithoutGil = nb::call_guard<ReleasedGil>;

  nb::set_leak_warnings(false);  // a program may exit with an engine still open
  module.attr("PANEL_ROWS") = kPanelRows;
  module.def("supported_isas", supported_isas);
  module.def("allocate", allocate);
  module.def("scratch_bytes", [](int threads, int rows, int width, int vocabulary) {
    return scratch_for(threads, rows, width, vocabulary).total(threads);
  });
  bind_recording(module);
  nb::class_<Player>(module, "Player")
      .def(nb::init<const std::string&, int, int, int, int>())
      .def("replay", &Player::replay, WithoutGil())
      .def("close", &Player::close, WithoutGil());
}
