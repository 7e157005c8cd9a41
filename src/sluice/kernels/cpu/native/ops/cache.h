// The KV cache, as sluice/kernels/cache.py lays it out.
#pragma once

#include "kernels.h"

namespace sluice {

struct Cache {
  uint8_t* data;
  int pages;   // of a layer; those of the next layer follow
  int planes;  // of a page: the heads of every kind
  int spread;  // the run of dimensions over which keys and queries are spread, or 1
  CellLayout layout;

  size_t plane_bytes() const { return kPageTokens * (layout.code_bytes + layout.scale_bytes); }
  size_t page_bytes() const { return planes * plane_bytes(); }
  uint8_t* plane(size_t page, int index) const { return data + page * page_bytes() + index * plane_bytes(); }

  void write(const Kernels& kernels, const float* x, int32_t cell, int index) const {
    kernels.write_cell(x, layout, plane(cell / kPageTokens, index), cell % kPageTokens);
  }
};

}  // namespace sluice
