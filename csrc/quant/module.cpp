// The Python bindings of the encoders. Threads take runs of rows from a shared counter.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "cpu/processor.h"
#include "job.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace sluice {
namespace {

constexpr size_t TASK_ROWS = 16;           // a multiple of every instruction set's lane count
constexpr size_t THREAD_VALUES = 1 << 15;  // fewer values than this do not pay for starting a thread

template <class Value, size_t DIMENSIONS>
using Array = nb::ndarray<Value, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;

struct Isa {
  const char* name;
  const Encoder* encoders;
};

// Returns the instruction sets that this processor can run, fastest first.
std::vector<Isa> usable_isas() {
  std::vector<Isa> isas;
#ifdef SLUICE_X86
  if (can_run_avx512_floats()) isas.push_back({"avx512", avx512::ENCODERS});
  if (can_run_avx2()) isas.push_back({"avx2", avx2::ENCODERS});
#endif
  isas.push_back({"portable", portable::ENCODERS});
  return isas;
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : usable_isas()) names.push_back(isa.name);
  return names;
}

const Encoder& find_encoder(const std::string& format, const std::string& isa_name) {
  for (const Isa& isa : usable_isas()) {
    if (isa_name != isa.name) continue;
    for (const Encoder* encoder = isa.encoders; encoder->format; ++encoder) {
      if (format == encoder->format) return *encoder;
    }
  }
  throw std::invalid_argument("there is no " + isa_name + " encoder for " + format);
}

Source find_source(const std::string& name) {
  if (name == "F32") return Source::F32;
  if (name == "F16") return Source::F16;
  if (name == "BF16") return Source::BF16;
  throw std::invalid_argument("the encoders do not read " + name);
}

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("an encoder was given the wrong shape of ") + what);
}

bool run(const Encoder& encoder, const Job& job, size_t rows, size_t threads) {
  int32_t limit;
  std::memcpy(&limit, &LARGEST_WEIGHT, sizeof limit);
  std::atomic<size_t> next{0};
  std::atomic<bool> in_range{true};
  const auto work = [&] {
    for (size_t row; in_range && (row = next.fetch_add(TASK_ROWS)) < rows;) {
      if (encoder.encode(job, row, std::min(row + TASK_ROWS, rows)) > limit) in_range = false;
    }
  };
  threads = std::min({threads, rows * job.columns / THREAD_VALUES, (rows + TASK_ROWS - 1) / TASK_ROWS});
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    while (others.size() + 1 < threads) others.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start will take all the rows.
  }
  work();
  for (std::thread& other : others) other.join();
  return in_range;
}

bool encode(const std::string& format, const std::string& source_name, Array<const uint8_t, 2> values,
            Array<uint8_t, 2> out, size_t first_row, size_t matrix_rows, Array<const float, 2> importance,
            Array<const float, 1> scales, Array<const float, 1> levels, size_t threads, const std::string& isa) {
  const Encoder& encoder = find_encoder(format, isa);
  const Source source = find_source(source_name);
  const size_t rows = values.shape(0), block_bytes = encoder.block_size * (source == Source::F32 ? 4 : 2);
  const size_t blocks = values.shape(1) / block_bytes, columns = blocks * encoder.block_size;
  require(values.shape(1) % block_bytes == 0 && matrix_rows > 0, "values");
  require(out.shape(0) == rows && out.shape(1) == blocks * encoder.block_bytes, "output");
  const size_t matrices = (first_row + rows + matrix_rows - 1) / matrix_rows;
  require(!importance.is_valid() || (importance.shape(0) >= matrices && importance.shape(1) == columns), "importance");
  require(scales.is_valid() ? scales.size() >= matrices : !encoder.scaled, "scales");
  require(levels.is_valid() ? levels.size() == INDEXED_LEVELS : !encoder.indexed, "levels");
  const auto data = [](const auto& array) { return array.is_valid() ? array.data() : nullptr; };
  const Job job{source,      values.data(),    out.data(),   columns,     first_row,
                matrix_rows, data(importance), data(scales), data(levels)};
  const nb::gil_scoped_release released;
  return run(encoder, job, rows, threads);
}

}  // namespace
}  // namespace sluice

NB_MODULE(_encoders, module) {
  module.def("supported_isas", sluice::supported_isas);
  module.def("encode", sluice::encode, "format"_a, "source"_a, "values"_a.noconvert(), "out"_a.noconvert(),
             "first_row"_a, "matrix_rows"_a, "importance"_a.none(), "scales"_a.none(), "levels"_a.none(),
             "threads"_a, "isa"_a, "False, with `out` unfinished, if a value is NaN or beyond float16's range.");
}
