// The host's end of the host queue, which lives in pinned memory. kernels/cuda/offload/host_queue.cu is the
// GPU's end.
//
// The GPU posts a step's inputs and later collects the host's answer. The host supplies commands, which the
// GPU takes in order: bytes to copy from RAM to VRAM, and the place in VRAM of each expert to run. The host
// never calls the CUDA driver, so nothing that Python does can block it while the GPU waits.
//
// The GPU can read only pinned RAM. Other bytes are first copied to the command's own pinned staging buffer.
// A load (one batch of weights) that exceeds that buffer is spread over a fixed number of commands.
//
// A kernel that has waited too long gives up. From then on the GPU posts and takes nothing, the host abandons
// its part of the in-flight steps, and the engine discards their results and resets the queue.
#pragma once

#include <deque>

#include "offload/store.h"

namespace sluice {

constexpr int kCommands = 2;  // commands that may be waiting for the GPU to take them
constexpr int kMaxCommandExperts = 128;
constexpr size_t kPlaceBytes = 256;  // a place is a VRAM offset in units of this many bytes

struct Move {
  uint64_t ram_at, vram_at, bytes;
};

struct Command {
  int32_t move_count, unused[3];
  int32_t places[kMaxExperts];  // kPadding for an expert that the GPU does not run
  Move moves[kMaxCommandExperts * kExpertMatrices];
};

// The counters wrap around. Each end's counters fill 128 bytes, the widest cache line between CPU and GPU.
struct Mailbox {
  struct {
    std::atomic<uint32_t> supplied, answered, closed, unused[29];
  } host;
  struct {
    std::atomic<uint32_t> posted, taken, gave_up, unused[29];
  } device;
  Command commands[kCommands];
};

static_assert(offsetof(Mailbox, commands) == 256 && sizeof(Command) == 13328, "host_queue.py must agree on these");

// The RAM that the GPU can read. In a move's source offset, the staging buffers follow the pinned store.
struct Pinned {
  size_t store_bytes;    // pinned bytes at the start of the store
  uint8_t* staging;      // kCommands buffers, or null if the whole store is pinned
  size_t staging_bytes;  // bytes per staging buffer
  int load_commands;     // commands that carry one load in a step of many tokens
};

// The CUDA driver calls these on its own thread, before a kernel that would otherwise have to wait. They
// return once the host has supplied the next command, or has answered the last post.
void await_command(void* mailbox);
void await_answer(void* mailbox);

class HostQueue {
 public:
  HostQueue(Store& store, Mailbox* mailbox, Pinned readable) : pinned(readable), store_(store), mailbox_(*mailbox) {}

  // Makes every wait, at both ends, fail from now on.
  void close() { mailbox_.host.closed = 1; }

  bool gpu_gave_up() const { return mailbox_.device.gave_up; }

  // Resets the counters. The GPU must be idle, and its own counters must be set to zero too.
  void reset();

  bool has_post() const { return mailbox_.device.posted != posts_; }
  void await_post();
  void answer() { mailbox_.host.answered = posts_; }

  // Begins a load that the GPU takes as `commands` commands. It has no moves yet, and no expert has a place.
  void open_load(int experts, int commands);

  // These add to the open load: a move from RAM to VRAM, and a callback for when the GPU has copied it.
  void move(const uint8_t* bytes, size_t count, size_t vram_at, Pool& pool);
  void after_taking(std::function<void()> release) {
    releases_.emplace_back(commands_ + 1, std::move(release));
  }

  // Hands the rest of the load to the GPU, with its experts' places.
  void supply();

  // Waits until the GPU has taken every command that was supplied.
  void drain() { await_taken(commands_); }

  const Pinned pinned;
  std::vector<int32_t> places;  // each expert's place in the latest load

 private:
  Command& command() { return mailbox_.commands[commands_ % kCommands]; }
  void open_command();
  void next_command();
  void await(const std::atomic<uint32_t>& count, uint32_t wanted);
  void await_taken(uint32_t commands);
  void release_taken();

  Store& store_;
  Mailbox& mailbox_;
  uint32_t posts_ = 0, commands_ = 0;
  int spare_commands_ = 0;   // commands that the open load has left after the open one
  size_t staged_bytes_ = 0;  // bytes used in the open command's staging buffer
  std::deque<std::pair<uint32_t, std::function<void()>>> releases_;  // each with the `taken` count it awaits
};

}  // namespace sluice
