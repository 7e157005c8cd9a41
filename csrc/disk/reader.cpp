#include "disk/reader.h"

#include <stdexcept>
#include <system_error>

#include "disk/dispatcher.h"
#include "system.h"

namespace sluice {
namespace {

constexpr const char* kDescriptions[] = {"io_uring, direct", "pread, direct", "pread, buffered",
                                         "pread, from memory"};  // in the order of `Method`

std::optional<Method> forced_method() {
  const std::string value = environment_variable("SLUICE_READER");
  if (value.empty()) return std::nullopt;
  std::string name = value;
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  if (name == "io_uring") return Method::kRing;
  if (name == "pread") return Method::kDirect;
  if (name == "buffered") return Method::kBuffered;
  throw std::runtime_error("SLUICE_READER is '" + printable(value) +
                           "'; set it to io_uring, pread or buffered, or unset it");
}

}  // namespace

struct Reader::State {
  explicit State(double patience_seconds) : dispatcher(patience_seconds) {}

  const std::optional<Method> forced = forced_method();
  Method best = forced.value_or(Method::kRing);
  std::mutex listing;  // lets any thread call `method` while a file is being opened
  std::vector<std::unique_ptr<DiskFile>> files;
  Dispatcher dispatcher;  // declared last, so that its workers end before the files close
};

Reader::Reader(double patience_seconds) : state_(std::make_unique<State>(patience_seconds)) {
  if (state_->best != Method::kRing) return;
  const Outcome failure = state_->dispatcher.hire(Method::kRing);
  if (failure && state_->forced) {
    throw std::runtime_error("SLUICE_READER asks for io_uring, which this system does not offer (" +
                             printable(std::generic_category().message(static_cast<int>(-failure))) +
                             "); set it to pread, or unset it");
  }
  if (failure) state_->best = Method::kDirect;
}

Reader::~Reader() = default;

int Reader::open(const std::string& path, uint64_t size, int64_t modified_ns, int drive) {
  auto file = std::make_unique<DiskFile>(path, Handle::Stamp{size, modified_ns}, state_->best,
                                         state_->forced.has_value());
  if (const Outcome failure = state_->dispatcher.hire(file->method())) {
    throw std::runtime_error(file->unreadable(failure));
  }
  file->drive = drive;
  std::lock_guard lock(state_->listing);
  state_->files.push_back(std::move(file));
  return static_cast<int>(state_->files.size()) - 1;
}

void Reader::start(const Extent& extent, uint8_t* buffer, Arrival& arrival) {
  state_->dispatcher.start(*state_->files.at(extent.file), extent, buffer, arrival);
}

std::string Reader::await(Arrival& arrival) { return state_->dispatcher.await(arrival); }

Reader::Totals Reader::totals() const { return state_->dispatcher.totals(); }

std::string Reader::method() const {
  std::lock_guard lock(state_->listing);
  std::string methods;
  for (const auto& file : state_->files) {
    const char* description = kDescriptions[static_cast<int>(file->method())];
    if (methods.find(description) != std::string::npos) continue;
    methods.append(methods.empty() ? "" : " and ").append(description);
  }
  return methods.empty() ? kDescriptions[static_cast<int>(state_->best)] : methods;
}

}  // namespace sluice
