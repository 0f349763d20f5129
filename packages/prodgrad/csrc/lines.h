// How every op finds its lines in memory, and the segments that cut them.
#pragma once

#include <gradops/core/dtype.h>

namespace gradops::prodgrad {

// A dimension, with a stride for each of an op's operands.
template <int Operands>
struct DimOf {
  int64_t size;
  int64_t stride[Operands];

  // A sort key that puts dimensions in the first operand's memory order, with broadcast and size-1
  // dimensions last.
  int64_t spacing() const {
    return size > 1 && stride[0] ? greater(stride[0], -stride[0]) : INT64_MAX;
  }
};

// One or more dimensions under a single flat index, the fastest first.
template <int Operands>
struct AxisOf {
  static constexpr int kMaxRank = 32;

  int64_t size;
  int rank;
  DimOf<Operands> dim[kMaxRank];

  GRADOPS_INLINE int64_t offset(int64_t index, int operand) const {
    int64_t offset = 0;
    for (int d = 0; d < rank - 1; ++d) {
      const int64_t rest = index / dim[d].size;
      offset += (index - rest * dim[d].size) * dim[d].stride[operand];
      index = rest;
    }
    return offset + index * dim[rank - 1].stride[operand];
  }
};

// The last k in (low, high] for which `predicate` holds, or else `low`. It must hold up to some k,
// and not after.
template <class F>
GRADOPS_INLINE int64_t bisect(int64_t low, int64_t high, F predicate) {
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (predicate(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Offsets that cut each line into segments, which are scanned independently. They come from the
// user, unchecked: bad ones are an exception on the CPU, and an assertion on a GPU.
struct Offsets {
  const void* offsets;  // Null if the lines are not segmented.
  bool is_64_bit;
  int64_t stride;
  int64_t count;
  int64_t steps;
  bool reversed;  // The steps run from the input's last row to its first.

  GRADOPS_INLINE int64_t offset(int64_t k) const {
    return is_64_bit ? static_cast<const int64_t*>(offsets)[k * stride]
                     : static_cast<const int32_t*>(offsets)[k * stride];
  }

  GRADOPS_INLINE bool is_valid(int64_t k) const {
    return (k ? offset(k - 1) : 0) <= offset(k) && offset(k) <= steps;
  }

  // Segment k has the steps from bound(k) to bound(k + 1).
  GRADOPS_INLINE int64_t bound(int64_t k) const {
    return reversed ? int64_t(steps - uint64_t(offset(count - k))) : offset(k);
  }

  // The last k from `low` to `count` whose bound is at most `step`, or else `low`, which may be -1.
  GRADOPS_INLINE int64_t find(int64_t step, int64_t low = -1) const {
    // Callers mostly want the very next segment, so test that before searching them all.
    const int64_t high = low + 2 <= count && bound(low + 2) > step ? low + 1 : count;
    return bisect(low, high, [&](int64_t k) { return bound(k) <= step; });
  }
};

}  // namespace gradops::prodgrad
