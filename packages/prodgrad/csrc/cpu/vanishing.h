// A shortcut for long lines whose products fall far below float32's range, as random factors' do.
// Such a result is a zero, so only its sign must be computed, and a proof that it is small enough.
#pragma once

#include "../params.h"

namespace gradops::prodgrad {

// Returns whether it wrote the result. It takes forward passes of contiguous float32 lines, and
// only if all of them vanish.
bool multiply_vanishing(const Params& p);

}  // namespace gradops::prodgrad
