// What ops.cpp asks of a backend. cpu/ and cuda/ each define these functions, and a library links
// one of the two.
//
// The input is a set of lines, each a sequence of steps with one factor each. With P(i) the product
// of a line's first i factors, the output is the total P(n), or at each step i the inclusive P(i +
// 1) or the exclusive P(i). algebra.h has the gradient's recurrences.
#pragma once

#include "lines.h"

namespace gradops::prodgrad {

enum class Readout { kTotal, kInclusive, kExclusive };

enum Operand {
  kInput,
  // The input's tangent. If `directed`, the result is the directional derivative along it.
  kDirection,
  // In the backward pass this is the output's gradient. If it is null, that gradient is all ones.
  kOutput,
  // The tangent of the output's gradient, or null if it has none.
  kGradDirection,
  kGradInput,
  kOperands,
};

using Dim = DimOf<kOperands>;
using Axis = AxisOf<kOperands>;

// With segments, the steps have one dimension. A step that is in no segment outputs the empty
// product, and has a zero gradient.
struct Segments : Offsets {
  Dim totals;  // The dimension that has a total for each segment.
};

// Strides may be anything, and are negative along a reversed line. A total has zero strides along
// its line. Either every operand is float64, or none is. Only segmented lines can be empty.
struct Params {
  Readout readout;
  bool backward;
  bool directed;
  void* data[kOperands];
  DType dtype[kOperands];
  Axis lines;
  Axis steps;
  Segments segments;

  GRADOPS_INLINE bool is_segmented() const { return segments.offsets; }
  GRADOPS_INLINE Operand result() const { return backward ? kGradInput : kOutput; }

  // Whether the operand has an element for each line, in place of one for each step.
  bool is_total(int operand) const {
    return readout == Readout::kTotal && (operand == kOutput || operand == kGradDirection);
  }

  // Whether the next line is closer in memory than the next step.
  bool lines_are_adjacent() const {
    return lines.size > 1 && lines.dim[0].spacing() <= steps.dim[0].spacing();
  }

  // The product of no factors, or its derivative.
  GRADOPS_INLINE float empty_result() const { return backward || directed ? 0 : 1; }
};

struct Call {
  const Params& params;
  void* workspace;
};

// How much device memory `multiply` needs as its workspace.
int64_t workspace_bytes(const Params& p);

// Writes the whole of p.result().
void multiply(const Call& call, Stream stream);

}  // namespace gradops::prodgrad
