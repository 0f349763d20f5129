// The kernels that have a thread for each segment. Those of multiply.cu go by step, so they never
// see an empty segment.
#pragma once

#include "../params.h"

namespace gradops::prodgrad {

// Asserts that the offsets are valid. The kernels before it must stay in bounds if they are not.
void check_offsets(const Offsets& segments, Stream stream);

// The nearest step to an offset that may be bad.
GRADOPS_INLINE int64_t clamped(int64_t offset, int64_t steps) {
  return greater(0, lesser(offset, steps));
}

// Writes the totals of empty segments, and asserts that the offsets are valid.
void finish_segments(const Params& p, Stream stream);

}  // namespace gradops::prodgrad
