// NEON with ARM's int8 matrix multiplication.
#pragma once

#include "simd/neon.h"

namespace sluice::i8mm {

// `tokens` and `rows` each hold two runs of eight signed bytes. Lane 2t + r gains the product of runs t and
// r.
SLUICE_INLINE Ints dot_add_pairs(Ints partial, Ints tokens, Ints rows) {
  return as_ints(vmmlaq_s32(as_signed(partial), as_signed_bytes(tokens), as_signed_bytes(rows)));
}

}  // namespace sluice::i8mm
