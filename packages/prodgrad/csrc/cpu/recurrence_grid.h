// Cuts a recurrence's lines into panels, which lie along one dimension and share vectors.
#pragma once

#include <algorithm>
#include <vector>

#include "../recurrence.h"
#include "vector.h"

namespace gradops::prodgrad::recurrence {

inline constexpr int64_t kMaxPanelLines = 128;
// A block's elements, which stay in the cache between its passes.
inline constexpr int64_t kBlockElements = 4096;

struct Panel {
  int64_t offset[kOperands];
  int64_t lines, steps;
};

// If vectors run along the lines, a panel is one line.
class Grid {
 public:
  Grid(std::vector<Dim> dims, const Dim& steps, int64_t workers, bool is_along)
      : steps(steps), dims_(std::move(dims)) {
    across = *std::ranges::min_element(dims_, {}, &Dim::spacing);
    is_transposed = across.size < 3 || across.spacing() > steps.spacing();
    // Lines that are transposed anyway can fill the lanes from their longest dimension.
    const bool takes_longest = !is_along && is_transposed && across.size < kChains * kLanes;
    const auto chosen = takes_longest ? std::ranges::max_element(dims_, {}, &Dim::size)
                                      : std::ranges::min_element(dims_, {}, &Dim::spacing);
    across = *chosen;

    int64_t others = 1;
    for (const Dim& dim : dims_) others *= &dim == &*chosen ? 1 : dim.size;
    constexpr int64_t kStrip = 32;
    const int64_t wanted = is_transposed ? kBlockElements / greater(steps.size, 1)
                                         : ceil_div(across.size, ceil_div(workers, others));
    width = lesser(std::clamp(round_up(wanted, kStrip), kStrip, kMaxPanelLines), across.size);
    if (is_along) width = 1;
    pitch = is_along ? 1 : round_up(width, kLanes);
    block_steps = kBlockElements / pitch;

    // Panels that share gates are consecutive. The chosen dimension now counts panels.
    *chosen = {ceil_div(across.size, width), {}};
    const Dim counter = *chosen;
    dims_.erase(chosen);
    const auto others_start = std::ranges::stable_partition(dims_, shares_gates).begin();
    counter_index_ = others_start - dims_.begin();
    dims_.insert(others_start, counter);
    for (int64_t d = 0; d < counter_index_ + shares_gates(across); ++d) sharing *= dims_[d].size;
    panels = others * counter.size;
  }

  Dim steps, across;
  bool is_transposed;
  int64_t width, pitch;  // The most lines in a panel, and the elements in a row of scratch.
  int64_t block_steps;
  int64_t panels, sharing = 1;  // Each run of `sharing` panels has the same gates.

  // `stretch` gives the steps, and the offsets of the first line.
  Panel panel(Panel stretch, int64_t index) const {
    stretch.lines = width;
    if (panels == 1) return stretch;
    for (int64_t d = 0; d < std::ssize(dims_); ++d) {
      const bool is_counter = d == counter_index_;
      const int64_t place = index % dims_[d].size * (is_counter ? width : 1);
      index /= dims_[d].size;
      if (is_counter) stretch.lines = lesser(width, across.size - place);
      for (int k = 0; k < kOperands; ++k)
        stretch.offset[k] += place * (is_counter ? across : dims_[d]).stride[k];
    }
    return stretch;
  }

 private:
  static bool shares_gates(const Dim& dim) { return dim.stride[kGradGates] == 0; }

  std::vector<Dim> dims_;
  int64_t counter_index_;
};

}  // namespace gradops::prodgrad::recurrence
