// Two output rows, one above the other, read mostly the same patch rows. Visiting their taps in this
// order loads such a row once for both, which nearly halves the loads. They are unaligned, and would
// otherwise take longer than the multiplications.
#pragma once

#include <vector>

#include "patch.h"

namespace gradops::aggregation {

class TapOrder {
 public:
  // A vector of the patch, and which tap it is to the upper and the lower output row.
  struct Step {
    int64_t offset;
    int64_t tap[2];
  };

  template <class Acc>
  TapOrder(const Window& window, const Patch<Acc>& patch) {
    const std::vector<int64_t>& start = patch.rows().start;
    const int64_t height = window.rows.kernel, width = window.columns.kernel;
    std::vector<int64_t> tap_at(patch.rows().size() + 1, -1);
    for (int64_t i = 0; i < height; ++i) tap_at[start[i]] = i;

    for (int64_t i = 0; i < height; ++i) {
      const int64_t lower = start[i] > 0 ? tap_at[start[i] - 1] : -1;
      const bool shared_by_upper = tap_at[start[i] + 1] >= 0;
      for (int64_t j = 0; j < width; ++j) {
        const int64_t offset = patch.offset(i, j), tap = i * width + j;
        (lower < 0 ? upper_ : both_).push_back({offset, {tap, lower * width + j}});
        if (!shared_by_upper) lower_.push_back({offset, {-1, tap}});
      }
    }
  }

  // Calls f(offset, step, Int<first>, Int<count>): rows [first, first + count) of `Rows` output rows
  // read the patch at `offset`.
  template <int Rows, class F>
  GRADOPS_INLINE void visit(int64_t patch_row_stride, F&& f) const {
    for (const Step& step : upper_) f(step.offset, step, Int<0>{}, Int<1>{});
    for (const Step& step : both_) f(step.offset, step, Int<0>{}, Int<Rows>{});
    if constexpr (Rows == 2) {
      for (const Step& step : lower_) f(step.offset + patch_row_stride, step, Int<1>{}, Int<1>{});
    }
  }

 private:
  std::vector<Step> upper_, both_, lower_;
};

}  // namespace gradops::aggregation
