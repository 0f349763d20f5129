// The work that goes by segment, and not by step.
#pragma once

#include "../params.h"

namespace gradops::prodgrad {

// Writes the totals of empty segments, and asserts that the offsets are valid.
void finish_segments(const Params& p, Stream stream);

}  // namespace gradops::prodgrad
