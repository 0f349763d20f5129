// A shortcut for a contiguous float32 matrix of short rows. The general path would transpose it a
// block at a time, and leave memory idle while it multiplies. This goes a few vectors at a time.
#pragma once

#include "../params.h"

namespace gradops::prodgrad {

// Returns how many of the first rows it has done, which is never all. It is 0 for other operands,
// and if a product leaves float64's range.
int64_t multiply_short_rows(const Params& p);

}  // namespace gradops::prodgrad
