// Weights as the inner loops want them: in the accumulator's type, with contiguous rows, normalised
// and in the window's order. Those that are not so already pass through a sheet of padded rows.
#pragma once

#include <span>

#include "channels.h"
#include "rotation.h"

namespace gradops::aggregation {

template <class Acc>
bool needs_sheets(const AggregationParams& p) {
  return !is_tiled<Acc>(p.weight) || p.normalises() || p.window.columns.shifts;
}

template <class Acc>
int64_t sheet_pitch(const AggregationParams& p) {
  return round_up(p.window.columns.output, kLanes<Vec<Acc>>);
}

// The weights of one row of outputs, for one row of their taps.
struct TapRow {
  int slice, phase, row;
  int64_t first;  // The tap of its first column, as stored.
};

// All the weights of a band of outputs. A sheet is (phases, rows, K, pitch).
template <class Acc>
class BandWeights {
 public:
  BandWeights(const AggregationParams& p, const Bands& bands);

  bool in_place() const { return in_place_; }
  int64_t plane_stride() const { return layout_.plane_stride; }
  int64_t row_stride() const { return layout_.row_stride; }

  // Without their contents.
  Phased<Acc> open(const Band& band) const;
  Phased<Acc> read(const Band& band) const;

  // Makes the weight's gradient, or the logits', from that of what `read` would give.
  void commit(const Band& band) const;

  // Those that `commit` found, if phases are summed. Otherwise its rows overwrite each other.
  Phased<Acc> probabilities(const Band& band) const;

 private:
  template <class F>
  void for_each_row(const Band& band, F&& f) const;

  const AggregationParams& p_;
  const Bands& bands_;
  bool in_place_;
  Phased<Acc> layout_;
  Rotation rotation_;
  Scratch<Acc> sheets_, probabilities_;
};

// Fills a sheet of (rows, kw, pitch). With logits it takes their norms.
template <class Acc>
void read_tap_rows(const AggregationParams& p, const Rotation& rotation, const Band& band,
                   std::span<const TapRow> rows, Acc* sheets);

}  // namespace gradops::aggregation
