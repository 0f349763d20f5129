// The sizes of a layer.
#pragma once

#include <gradops/core/dtype.h>

#include "cell.h"

namespace gradops::rnn {

struct Dims {
  Cell cell;
  DType dtype;
  int64_t directions;
  int64_t inputs, hidden;
  int64_t outputs;  // Of one direction. Fewer than `hidden` only if there is a projection.

  GRADOPS_INLINE bool projects() const { return outputs != hidden; }
  GRADOPS_INLINE int gates() const { return gates_of(cell); }
};

}  // namespace gradops::rnn
