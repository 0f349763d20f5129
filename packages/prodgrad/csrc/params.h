// What ops.cpp asks of a backend. cpu/ and cuda/ each define these functions, and a library links
// one of the two.
//
// The input is a set of lines, each a sequence of steps. With P(i) the product of a line's first i
// factors, the output reads out P(n), or P(i + 1) or P(i) at each step i.
#pragma once

#include <gradops/core/dtype.h>

namespace gradops::prodgrad {

enum class Readout { kTotal, kInclusive, kExclusive };

enum Operand {
  kInput,
  // If `directed`, the result is differentiated as the input moves along this.
  kDirection,
  // The backward pass reads the output's gradient here, or takes ones if it is null.
  kOutput,
  // How that gradient moves meanwhile, if it does.
  kGradDirection,
  kGradInput,
  kOperands,
};

struct Dim {
  int64_t size;
  int64_t stride[kOperands];

  // Orders dimensions as the input has them in memory, with expanded and trivial ones last.
  int64_t spacing() const {
    return size > 1 && stride[kInput] ? greater(stride[kInput], -stride[kInput]) : INT64_MAX;
  }
};

// One or more dimensions that are counted through as one, the fastest first.
struct Axis {
  static constexpr int kMaxRank = 32;

  int64_t size;
  int rank;
  Dim dim[kMaxRank];

  GRADOPS_INLINE int64_t offset(int64_t index, Operand operand) const {
    int64_t offset = 0;
    for (int d = 0; d < rank - 1; ++d) {
      const int64_t rest = index / dim[d].size;
      offset += (index - rest * dim[d].size) * dim[d].stride[operand];
      index = rest;
    }
    return offset + index * dim[rank - 1].stride[operand];
  }
};

// The last k up to `high` that is early, taking `low` to be.
template <class F>
GRADOPS_INLINE int64_t bisect(int64_t low, int64_t high, F is_early) {
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    is_early(middle) ? low = middle : high = middle - 1;
  }
  return low;
}

// Cuts the steps, which then have one dimension, into lines of their own. The offsets are the
// user's, unchecked. A step in no segment reads out the empty product, and has no gradient.
struct Segments {
  const void* offsets;  // Null if there is no cutting.
  bool is_64_bit;
  int64_t stride;
  int64_t count;
  int64_t steps;
  bool mirrored;  // The steps run from the input's last row to its first.
  Dim totals;     // The dimension that has a total for each segment.

  GRADOPS_INLINE int64_t offset(int64_t k) const {
    return is_64_bit ? static_cast<const int64_t*>(offsets)[k * stride]
                     : static_cast<const int32_t*>(offsets)[k * stride];
  }

  GRADOPS_INLINE bool is_valid(int64_t k) const {
    return (k ? offset(k - 1) : 0) <= offset(k) && offset(k) <= steps;
  }

  // Segment k has the steps from bound(k) to bound(k + 1).
  GRADOPS_INLINE int64_t bound(int64_t k) const {
    return mirrored ? int64_t(steps - uint64_t(offset(count - k))) : offset(k);
  }

  // The last k from `low` to `count` whose bound is at most `step`, or else `low`, which may be -1.
  GRADOPS_INLINE int64_t find(int64_t step, int64_t low = -1) const {
    // A walk along the steps mostly wants the very next segment.
    const int64_t most = low + 2 <= count && bound(low + 2) > step ? low + 1 : count;
    return bisect(low, most, [&](int64_t k) { return bound(k) <= step; });
  }
};

// Strides may be anything, and are negative along a reversed line. A total's are zero along its
// line. Either every operand is float64, or none is. Only segmented lines can be empty.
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

// Writes the whole of p.result(). Bad offsets are an exception on the CPU, and an assertion on a
// GPU.
void multiply(const Call& call, Stream stream);

}  // namespace gradops::prodgrad
