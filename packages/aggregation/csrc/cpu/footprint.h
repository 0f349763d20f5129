// The rows of a tensor that a band reads. With circular padding or a large dilation they are not
// adjacent, so when they must be staged they are stacked, and scratch stays the size of a band.
#pragma once

#include <gradops/cpu/tile.h>

#include <algorithm>
#include <vector>

namespace gradops::aggregation {

using namespace cpu;

class Footprint {
 public:
  explicit Footprint(std::vector<int> rows) : rows_(std::move(rows)) {
    std::sort(rows_.begin(), rows_.end());
    rows_.erase(std::unique(rows_.begin(), rows_.end()), rows_.end());
  }

  static int64_t tallest(const std::vector<Footprint>& footprints) {
    int64_t most = 0;
    for (const Footprint& footprint : footprints) most = greater(most, footprint.rows_.size());
    return most;
  }

  // A tile that holds these rows of `planes`.
  template <class Acc>
  Tile<Acc> read(const Stage<Acc>& stage, int64_t worker, const View<3>& planes) const {
    const Tile<Acc> tile = stage.open(worker, planes);
    if (stage.in_place()) return tile;
    for (size_t first = 0, end = 1; first < rows_.size(); first = end++) {
      while (end < rows_.size() && rows_[end] == rows_[end - 1] + 1) ++end;
      copy(planes.slice(1, rows_[first], end - first), tile.from(0, first));
    }
    return tile;
  }

  // Where `row` starts in a plane of that tile.
  template <class Acc>
  int64_t offset(const Stage<Acc>& stage, int row) const {
    if (stage.in_place()) return row * stage.row_stride();
    return (std::lower_bound(rows_.begin(), rows_.end(), row) - rows_.begin()) * stage.row_stride();
  }

 private:
  std::vector<int> rows_;
};

}  // namespace gradops::aggregation
