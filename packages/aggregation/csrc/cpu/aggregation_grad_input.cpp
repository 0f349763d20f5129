// input[c, y, x] = sum over the taps t of outputs (h, w) that read (y, x) of
//                  weight[c mod G, t, h, w] * output[c, h, w]
//
// One input row at a time, in two steps. The first sums over the (output row, tap row) pairs that
// read it, for each tap column apart, so nothing is shifted and one load serves several columns. The
// second shifts those partial rows into place and folds the padding.
#include <gradops/cpu/tile.h>

#include <algorithm>

#include "bands.h"
#include "readers.h"

namespace gradops::aggregation {
namespace {

// For a band of input rows, the output rows that read it. They need not be adjacent, so they are
// stacked in a tile, and `slot` finds a row there.
struct Footprint {
  struct Run {
    int64_t row, rows, slot;
  };
  std::vector<Run> runs;
  int64_t slots = 0;

  explicit Footprint(std::span<const Reader> readers) {
    std::vector<int64_t> rows;
    for (const Reader& reader : readers) rows.push_back(reader.out);
    std::sort(rows.begin(), rows.end());
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    for (const int64_t row : rows) {
      if (runs.empty() || runs.back().row + runs.back().rows < row) runs.push_back({row, 0, slots});
      ++runs.back().rows, ++slots;
    }
  }

  int64_t slot(int64_t row) const {
    const auto run = std::partition_point(runs.begin(), runs.end(),
                                          [&](const Run& r) { return r.row + r.rows <= row; });
    return run->slot + row - run->row;
  }

  template <class Acc>
  void stack(const View<3>& planes, Tile<Acc> tile) const {
    for (const Run& run : runs) copy(planes.slice(1, run.row, run.rows), tile.from(0, run.slot));
  }
};

// A reader, as offsets into the tiles of weights and outputs.
struct Term {
  int64_t weight, output, ahead;
};

// partial[c, j] = sum over terms of weight[j] * output[c], for `Columns` tap columns.
template <class V, int Channels, int Columns>
void sum_terms(std::span<const Term> terms, Tile<Lane<V>> weight, Tile<Lane<V>> output,
               Tile<Lane<V>> partial, int64_t width) {
  for_each_vector<V>(width, [&](int64_t column, auto lanes) GRADOPS_INLINE_LAMBDA {
    V sum[Columns][Channels] = {};
    for (const Term& term : terms) {
      V w[Columns];
      unroll<Columns>([&](auto j) GRADOPS_INLINE_LAMBDA {
        const Lane<V>* address = weight.at(j, 0, column + term.weight);
        prefetch(address, term.ahead);
        w[j] = lanes.load(address);
      });
      unroll<Channels>([&](auto c) GRADOPS_INLINE_LAMBDA {
        const V y = load_once<V>(output.at(c, 0, column + term.output));
        unroll<Columns>([&](auto j) GRADOPS_INLINE_LAMBDA { sum[j][c] += w[j] * y; });
      });
    }
    unroll<Columns * Channels>([&](auto k) GRADOPS_INLINE_LAMBDA {
      constexpr int j = k / Channels, c = k % Channels;
      store(partial.at(c, j, column), sum[j][c]);
    });
  });
}

template <class V>
void gather(const AggregationParams& p) {
  using Acc = Lane<V>;
  const Axis &rows = p.window.rows, &columns = p.window.columns;
  const int64_t block = lesser(p.group_size(), kMaxChannels);
  const int64_t pitch = round_up(columns.output, kLanes<V>);
  const Bands bands = aggregation_bands(p, rows.input);
  const Readers readers(rows);
  const RowMap<V> fold = fold_columns<V>(columns, pitch);
  const Lookahead lookahead(p.weight);

  std::vector<Footprint> footprints;
  int64_t slots = 0;
  for (int64_t row = 0; row < rows.input; row += bands.rows()) {
    footprints.emplace_back(readers.of(row, lesser(bands.rows(), rows.input - row)));
    slots = greater(slots, footprints.back().slots);
  }
  const Stage<Acc> weights(p.weight, bands.workers(), p.window.taps(), slots);
  const Stage<Acc> inputs(p.input, bands.workers(), block, bands.rows());
  const Scratch<Acc> outputs(bands.workers(), slots * block * pitch);
  const Scratch<Acc> partials(bands.workers(), block * columns.kernel * pitch);

  const Tile<Acc> layout = weights.open(0, p.weight[0][0]);
  std::vector<Term> terms;
  for (int64_t row = 0; row < rows.input; ++row) {
    for (const auto [out, tap] : readers.of(row)) {
      const int64_t slot = footprints[row / bands.rows()].slot(out);
      terms.push_back({tap * columns.kernel * layout.plane_stride +
                           (weights.in_place() ? out : slot) * layout.row_stride,
                       slot * block * pitch, weights.in_place() ? lookahead.from(out) : 0});
    }
  }

  bands.run(is_channels_last(p.input), [&](const Band& band) {
    const Footprint& footprint = footprints[band.row / bands.rows()];
    const View<3> w = p.weight[band.n][band.group];
    const Tile<Acc> weight = weights.open(band.worker, w);
    const Tile<Acc> output{outputs[band.worker], pitch, block * pitch};
    const Tile<Acc> partial{partials[band.worker], columns.kernel * pitch, pitch};
    if (!weights.in_place()) footprint.stack(w, weight);

    for_each_channel_block(p.group_size(), [&](auto channels, int64_t first) {
      footprint.stack(channels_of(p.output, band, p.groups(), first, channels), output);
      const View<3> x =
          channels_of(p.input, band, p.groups(), first, channels).slice(1, band.row, band.rows);
      const Tile<Acc> input = inputs.open(band.worker, x);
      for (int64_t row = 0; row < band.rows; ++row) {
        const std::span<const Term> own(terms.data() + readers.of(0, band.row + row).size(),
                                        readers.of(band.row + row).size());
        for_each_block<3, 2, 1>(columns.kernel, [&](auto count, int64_t j) {
          sum_terms<V, channels, count>(own, weight.from(j, 0), output, partial.from(0, j),
                                        columns.output);
        });
        fold.template apply<channels>(partial.data, partial.plane_stride, input.at(0, row),
                                      input.plane_stride);
      }
      inputs.commit(band.worker, x);
    });
  });
}

}  // namespace

void aggregation_grad_input(const AggregationParams& p, Stream) {
  dispatch_vector(p.input.dtype, p.window.columns.output, [&]<class V>(V) { gather<V>(p); });
}

}  // namespace gradops::aggregation
