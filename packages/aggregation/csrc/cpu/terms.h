// What each row of the input's gradient sums: the rows of weights and outputs that read it.
#pragma once

#include "footprint.h"
#include "readers.h"
#include "weights.h"

namespace gradops::aggregation {

// Offsets into the tiles that `Terms` reads.
struct Term {
  int64_t weight, weight_ahead, output;
};

template <class Acc>
class Terms {
 public:
  Terms(const AggregationParams& p, const Bands& bands)
      : p_(p),
        band_rows_(bands.rows()),
        has_sheets_(needs_sheets<Acc>(p)),
        readers_(p.window.rows),
        rotation_(p, sheet_pitch<Acc>(p)),
        slices_(find_slices()),
        rows_(find_rows()),
        outputs_(p.output, bands.workers(), Footprint::tallest(slices_), block_size(p),
                 Footprint::tallest(rows_)),
        sheets_(bands.workers(), tabulate()) {}

  std::span<const Term> of(int64_t z, int64_t row) const { return select(terms_, z, row, 1); }

  // Its planes are the tap columns.
  Tile<Acc> read_weights(const Band& band) const {
    if (!has_sheets_) return {p_.weight.at<Acc>(band.n, band.group), p_.weight.stride[4], 0};
    read_tap_rows(p_, rotation_, band, select(tap_rows_, band.slice, band.row, band.rows),
                  sheets_[band.worker]);
    return {sheets_[band.worker], sheet_pitch<Acc>(p_), 0};
  }

  Tile<Acc> read_outputs(const ChannelBlock& block) const {
    const Band& band = block.band;
    const Tile<Acc> tile = outputs_.open(band.worker, block.planes(p_.output, 0));
    if (outputs_.in_place()) return tile;
    slices_[band.slice].for_each_run([&](int first, int64_t slices, int64_t layer) {
      for (int k = 0; k < slices; ++k) {
        const View<4> planes = block.planes(p_.output, first + k);
        rows_[band.row / band_rows_].for_each_run([&](int row, int64_t rows, int64_t place) {
          outputs_.fetch(band.worker, planes.slice(2, row, rows), layer + k, place);
        });
      }
    });
    return tile;
  }

 private:
  template <class T>
  std::span<const T> select(const std::vector<T>& table, int64_t z, int64_t row,
                            int64_t rows) const {
    const int64_t* const first = &first_[z * p_.window.rows.input + row];
    return std::span(table).subspan(first[0], first[rows] - first[0]);
  }

  std::vector<Footprint> find_slices() const {
    std::vector<Footprint> footprints;
    for (int z = 0; z < p_.depth.input; ++z) {
      std::vector<int> slices;
      p_.for_each_slice_reading(z, [&](int slice, int) { slices.push_back(slice); });
      footprints.emplace_back(std::move(slices));
    }
    return footprints;
  }

  std::vector<Footprint> find_rows() const {
    std::vector<Footprint> footprints;
    for (int64_t row = 0, height = p_.window.rows.input; row < height; row += band_rows_) {
      std::vector<int> rows;
      for (const Reader& reader : readers_.of(row, lesser(band_rows_, height - row))) {
        rows.push_back(reader.out);
      }
      footprints.emplace_back(std::move(rows));
    }
    return footprints;
  }

  // Returns the size of the largest band's sheet.
  int64_t tabulate() {
    const Lookahead lookahead = weight_lookahead(p_);
    const int64_t sheet_row = p_.window.columns.kernel * sheet_pitch<Acc>(p_);
    const int64_t* const stride = p_.weight.stride;
    int64_t sheet = 0, largest = 0;
    for (int z = 0; z < p_.depth.input; ++z) {
      for (int row = 0; row < p_.window.rows.input; ++row) {
        if (row % band_rows_ == 0) sheet = 0;
        for_each_reader(z, row, [&](const TapRow& at) {
          const int64_t output =
              slices_[z].place(outputs_, at.slice) * outputs_.slice_stride() +
              at.phase * outputs_.phase_stride() +
              rows_[row / band_rows_].place(outputs_, at.row) * outputs_.row_stride();
          if (has_sheets_) {
            terms_.push_back({sheet, 0, output}), tap_rows_.push_back(at);
            largest = greater(largest, sheet += sheet_row);
            return;
          }
          const int64_t weight = at.slice * stride[2] + at.phase * stride[3] +
                                 at.first * stride[4] + at.row * stride[5];
          terms_.push_back({weight, lookahead.from(at.row), output});
        });
        first_.push_back(terms_.size());
      }
    }
    return largest;
  }

  template <class F>
  void for_each_reader(int z, int row, F&& f) const {
    p_.for_each_slice_reading(z, [&](int slice, int layer) {
      const int a = p_.depth.stored(p_.depth_of(slice), layer);
      for (int phase = 0; phase < p_.phases(); ++phase) {
        for (const auto [out, i] : readers_.of(row)) {
          f(TapRow{slice, phase, out, p_.tap(a, p_.window.rows.stored(out, i), 0)});
        }
      }
    });
  }

  const AggregationParams& p_;
  int64_t band_rows_;
  bool has_sheets_;
  Readers readers_;
  Rotation rotation_;
  std::vector<Footprint> slices_, rows_;  // For each depth of the input, and for each band.
  OutputStage<Acc> outputs_;
  std::vector<int64_t> first_{0};  // Of each input row's terms.
  std::vector<Term> terms_;
  std::vector<TapRow> tap_rows_;
  Scratch<Acc> sheets_;
};

}  // namespace gradops::aggregation
