// The Python bindings of the disk reader on its own, for probes and benchmarks.
#include "bindings.h"

#include <cstring>
#include <stdexcept>
#include <vector>

#include "disk/reader.h"
#include "disk/upload.h"
#include "system.h"

namespace sluice {
namespace {

// A reader that owns numbered buffers and as many arrivals, so that they outlive its reads.
class SlotReader {
 public:
  SlotReader(size_t slots, size_t slot_bytes, double patience_seconds)
      : slot_bytes_(slot_bytes),
        pages_(slots * Extent::room(slot_bytes)),
        extents_(slots),
        arrivals_(slots),
        reader(patience_seconds) {
    std::memset(pages_.data(), 0, slots * Extent::room(slot_bytes));  // so that no read takes page faults
  }

  void start(int file, uint64_t offset, size_t bytes, size_t slot, size_t arrival) {
    if (bytes > slot_bytes_) throw std::invalid_argument("the extent is larger than a slot");
    extents_.at(slot) = {file, offset, bytes};
    reader.start(extents_[slot], buffer(slot), arrivals_.at(arrival));
  }

  void wait(size_t arrival) {
    const std::string problem = reader.await(arrivals_.at(arrival));
    if (!problem.empty()) throw std::runtime_error(problem);
  }

  bool landed(size_t arrival) const { return arrivals_.at(arrival).landed(); }

  nb::bytes contents(size_t slot) const {
    const Extent& extent = extents_.at(slot);
    return nb::bytes(buffer(slot) + extent.lead(), extent.bytes);
  }

 private:
  uint8_t* buffer(size_t slot) const { return pages_.data() + slot * Extent::room(slot_bytes_); }

  size_t slot_bytes_;
  Pages pages_;
  std::vector<Extent> extents_;
  std::vector<Arrival> arrivals_;

 public:
  Reader reader;  // declared last, so that it is destroyed first
};

using FileArgument = std::tuple<nb::bytes, uint64_t, int64_t>;
using PieceArgument =
    std::tuple<size_t, uint64_t, size_t, size_t, size_t, uint64_t, uintptr_t, unsigned, unsigned, nb::bytes>;

void start_upload(Upload* self, const std::vector<uintptr_t>& calls, const std::vector<FileArgument>& files,
                  const std::vector<PieceArgument>& listed, const std::vector<uintptr_t>& buffers) {
  std::vector<Upload::Source> sources;
  for (const auto& [path, size, modified_ns] : files) {
    sources.push_back({{path.c_str(), path.size()}, {size, modified_ns}});
  }
  std::vector<Upload::Piece> pieces;
  for (const auto& [file, offset, rows, size, paired, target, kernel, blocks, threads, packed] : listed) {
    const std::string arguments(packed.c_str(), packed.size());
    pieces.push_back({file, offset, rows, size, paired, target, kernel, blocks, threads, arguments});
  }
  const Upload::Driver driver{calls.at(0), calls.at(1), calls.at(2), calls.at(3), calls.at(4), calls.at(5)};
  new (self) Upload(driver, sources, std::move(pieces), buffers);
}

}  // namespace

void bind_disk(nb::module_& module) {
  nb::class_<Upload>(module, "Upload")
      .def("__init__", start_upload)
      .def_prop_ro("arrived", &Upload::arrived)
      .def_prop_ro("failed", &Upload::failed)
      .def("stop", &Upload::stop, nb::call_guard<nb::gil_scoped_release>());
  using namespace nb::literals;

  nb::class_<SlotReader>(module, "SlotReader")
      .def(nb::init<size_t, size_t, double>(), "slots"_a, "slot_bytes"_a,
           "patience_seconds"_a = Reader::kPatienceSeconds)
      .def("open",
           [](SlotReader& self, const nb::bytes& path, uint64_t size, int64_t modified_ns, int drive) {
             return self.reader.open({path.c_str(), path.size()}, size, modified_ns, drive);
           },
           "path"_a, "size"_a, "modified_ns"_a, "drive"_a = 0)
      .def("start", &SlotReader::start, "file"_a, "offset"_a, "bytes"_a, "slot"_a, "arrival"_a)
      .def("wait", &SlotReader::wait, WithoutGil())
      .def("landed", &SlotReader::landed)
      .def("contents", &SlotReader::contents)
      .def("method", [](const SlotReader& self) { return self.reader.method(); })
      .def("totals", [](const SlotReader& self) {
        const Reader::Totals totals = self.reader.totals();
        return std::pair(totals.bytes, totals.seconds);
      });
}

}  // namespace sluice
