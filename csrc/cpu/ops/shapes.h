// These structs mirror the records of sluice.kernels.shapes, field for field.
#pragma once

#include <cstddef>

namespace sluice {

constexpr int kMaxExperts = 1024;

struct DeltaShape {
  int key_heads, value_heads, key_size, value_size, kernel_size;
  bool tiled;

  size_t values() const { return static_cast<size_t>(value_heads) * value_size; }
  size_t channels() const { return 2 * static_cast<size_t>(key_heads) * key_size + values(); }
  size_t matrix_floats() const { return values() * key_size; }
  size_t state_floats() const { return matrix_floats() + (kernel_size - 1) * channels(); }

  // The convolved heads are the query heads, then the key heads, then the value heads.
  int convolved_heads() const { return 2 * key_heads + value_heads; }
  int first_channel(int head) const {
    return head < 2 * key_heads ? head * key_size
                                : 2 * key_heads * key_size + (head - 2 * key_heads) * value_size;
  }
  int key_head(int value_head) const {
    return tiled ? value_head % key_heads : value_head / (value_heads / key_heads);
  }
};

struct ExpertShape {
  int count, used, width, shared_width;
  bool sigmoid = false, normalize = true;
  float scale = 1;
  int groups = 1, used_groups = 1;
  bool weighted = true;
};

struct MlaShape {
  int heads, query_rank, rank, nope_size, rotary_size, value_size;

  int cached_size() const { return rank + rotary_size; }
};

}  // namespace sluice
