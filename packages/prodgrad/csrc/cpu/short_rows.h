// A shortcut for a dense matrix of short rows, each of which holds one line or a few. Vectors along
// or across such lines would be mostly padding, so these run across the rows.
#pragma once

#include "../params.h"

namespace gradops::prodgrad {

// It goes by the layout alone, however few the rows are.
bool has_short_rows(const Params& p);

// Writes the results of the first of such rows, and takes those out of `p`. It always leaves some,
// and leaves all if a product leaves float64's range.
void multiply_short_rows(Params& p);

}  // namespace gradops::prodgrad
