// The input as the inner loops want it. A patch holds what one band of outputs reads, padded and
// reordered so that, whatever the stride and dilation, tap (i, j) of output (h, w) is the element
//
//   (rows.start[i] + h, columns.start[j] + w).
#pragma once

#include <gradops/cpu/tile.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "../window.h"
#include "row_map.h"

namespace gradops::aggregation {

// One axis of a patch. Taps whose positions overlap share slots, and positions no tap reads get none.
struct Slots {
  std::vector<int> position;  // Of each slot.
  std::vector<int64_t> start;     // For each tap, the slot of output 0.

  Slots(const Axis& axis, int64_t outputs) : start(axis.kernel) {
    // Taps this far apart read the same residue modulo the stride, `shift` outputs apart.
    const int64_t common = std::gcd(axis.stride, axis.dilation);
    const int64_t period = axis.stride / common, shift = axis.dilation / common;
    for (int64_t phase = 0; phase < lesser(period, axis.kernel); ++phase) {
      for (int64_t tap = phase; tap < axis.kernel; tap += period) {
        const int64_t shared = tap == phase ? 0 : greater(outputs - shift, 0);
        start[tap] = size() - shared;
        for (int64_t out = shared; out < outputs; ++out) position.push_back(axis.position(out, tap));
      }
    }
  }

  int64_t size() const { return position.size(); }
};

template <class Acc>
class Patch {
 public:
  // For bands of up to `rows` output rows of up to `channels` channels of `input`.
  Patch(const Window& window, const View<4>& input, int64_t workers, int64_t channels, int64_t rows)
      : axis_(window.rows),
        rows_(window.rows, rows),
        columns_(window.columns, window.columns.output),
        pitch_(round_up(columns_.size(), kLanes<V>)),
        row_stride_(channels * pitch_),
        pad_(window.columns.input, pitch_,
             [&](int64_t slot, auto add) {
               if (slot >= columns_.size()) return;
               const int64_t source = window.columns.source(columns_.position[slot]);
               if (source != Axis::kZero) add(source);
             }),
        stage_(input, workers, channels, 1),
        // Inner loops load whole vectors, and discard the lanes that lie past a row's end.
        scratch_(workers, rows_.size() * row_stride_ + kLanes<V>) {}

  // Where tap (i, j) of output (0, 0) lies in a packed tile.
  int64_t offset(int64_t i, int64_t j) const {
    return rows_.start[i] * row_stride_ + columns_.start[j];
  }

  const Slots& rows() const { return rows_; }

  // Packs `Channels` planes for the band that starts at output `row`.
  template <int Channels>
  Tile<Acc> pack(int64_t worker, const View<3>& planes, int64_t row) const {
    const Tile<Acc> patch{scratch_[worker], pitch_, row_stride_};
    for (int64_t slot = 0; slot < rows_.size(); ++slot) {
      const int source = axis_.source(rows_.position[slot] + row * axis_.stride);
      if (source == Axis::kZero || planes.size[2] == 0) {
        std::fill_n(patch.at(0, slot), Channels * pitch_, Acc{});
      } else {
        const Tile<Acc> line = stage_.read(worker, planes.slice(1, source, 1));
        pad_.template apply<Channels>(line.data, line.plane_stride, patch.at(0, slot), pitch_);
      }
    }
    return patch;
  }

 private:
  using V = Vec<Acc>;

  Axis axis_;
  Slots rows_, columns_;
  int64_t pitch_, row_stride_;
  RowMap<V> pad_;
  Stage<Acc> stage_;
  Scratch<Acc> scratch_;
};

}  // namespace gradops::aggregation
