// The linear recurrence, which cpu/ and cuda/ each define. With gates a, inputs b and upstream
// gradients g, in the order of the steps:
//
//   state    h(t) = a(t) h(t - 1) + b(t), from the initial state or 0
//   adjoint  r(t) = a(t + 1) r(t + 1) + g(t), from 0
//
// The gradient of b(t) is r(t), that of a(t) is r(t) h(t - 1), and that of the initial state is
// a(0) r(0). The backward pass recomputes h, since the output may have overflowed or been rounded.
//
// Results are as if the exponent had no limits. A state or an adjoint of zero stays zero times
// anything, even infinity or NaN. Runs of steps are composed only where their gates cannot grow:
// else the parts could cancel, where a loop would have been right.
#pragma once

#include <gradops/core/workspace.h>

#include "extended.h"
#include "lines.h"

namespace gradops::prodgrad::recurrence {

enum Operand {
  kOutput,  // In the backward pass, this is the output's gradient.
  kInputs,  // The backward pass has this and the initial state only for the gates' gradient.
  kGates,
  kInitial,
  kGradInputs,
  kGradGates,
  kGradInitial,
  kOperands,
};

using Dim = DimOf<kOperands>;
using Axis = AxisOf<kOperands>;

// Runs of steps may be composed if no product of consecutive gates exceeds this in magnitude.
inline constexpr float kMostGrowth = 256;

// An operand that is absent, or not wanted, has no data. Strides are never negative.
struct Params {
  bool backward;
  bool reverse;  // The steps run from the last to the first, within each segment.
  double gate;   // Every step's, if there is no tensor of gates.
  void* data[kOperands];
  // All are alike, except that gates and their gradient may be float32 beside a 16-bit type.
  DType dtype[kOperands];
  Axis lines;
  // For the initial state and its gradient, the stride is from one segment to the next.
  Dim steps;
  // A step in no segment gives zeros, and so does the initial state of an empty segment.
  Offsets segments;
  // The elements of the gates' gradient, which is dense. Where gates are broadcast, its strides are
  // 0, and it is summed.
  int64_t gate_count;
  Workspace workspace;

  GRADOPS_INLINE bool is_segmented() const { return segments.offsets; }
  GRADOPS_INLINE bool sums_gates() const {
    return data[kGradGates] && gate_count != lines.size * steps.size;
  }
};

// Writes the whole of each result. If there are no lines or no steps, it only checks the offsets.
void scan(const Params& p, Stream stream);

// The carry times a factor, but zero if the carry is.
template <class F>
GRADOPS_INLINE ExtendedFloat<F> carried(ExtendedFloat<F> carry, ExtendedFloat<F> factor) {
  factor.mantissa = carry.mantissa == 0 ? F{} : factor.mantissa;
  return carry * factor;
}

// An adjoint times a state, but zero if either is.
template <class F>
GRADOPS_INLINE ExtendedFloat<F> gate_gradient(ExtendedFloat<F> adjoint, ExtendedFloat<F> state) {
  adjoint.mantissa = state.mantissa == 0 ? F{} : adjoint.mantissa;
  return carried(adjoint, state);
}

}  // namespace gradops::prodgrad::recurrence
