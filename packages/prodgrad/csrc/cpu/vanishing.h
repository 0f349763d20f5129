// A shortcut for long lines whose products fall far below their dtype's range, as random factors'
// do. Such a result is a zero, so only its sign must be computed, and a proof that it is small
// enough.
#pragma once

#include "../params.h"

namespace gradops::prodgrad {

// Whether the lines are long, contiguous and float32, and the first starts as if it will vanish.
bool starts_to_vanish(const Params& p);

// Returns whether it wrote the result. It does for a forward pass in which every line vanishes:
// totals of contiguous or adjacent lines, and cumulative products of contiguous float32 ones.
bool multiply_vanishing(const Params& p);

}  // namespace gradops::prodgrad
