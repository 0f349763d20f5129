// input[c, y, x] = sum over the taps t of outputs (h, w) that read (y, x) of
//                  weight[c mod G, t, h, w] * output[c, h, w]
//
// One input row at a time, in two steps. The first sums over the (output row, tap row) pairs that
// read it, for each tap column apart, so nothing is shifted and one load serves several columns.
// The second shifts those partial rows into place and folds the padding.
#include "channels.h"
#include "footprint.h"
#include "planar.h"
#include "readers.h"

namespace gradops::aggregation {
namespace {

// A reader, as offsets into the tiles of weights and outputs.
struct Term {
  int64_t weight, weight_ahead, output;
};

// partial[j, c] = sum over terms of weight[j] * output[c], for `Columns` tap columns.
template <class V, int Channels, int Columns, class Acc = Lane<V>>
GRADOPS_INLINE void sum_terms(std::span<const Term> terms, Tile<Acc> weight, Tile<Acc> output,
                              Tile<Acc> partial, Prefix<V> lanes) {
  size_t done = 0;
  do {
    V sum[Columns][Channels] = {};
    for (const Term& term : terms.subspan(done, lesser(terms.size() - done, kTermsPerRun))) {
      V w[Columns];
      unroll<Columns>([&](auto j) GRADOPS_INLINE_LAMBDA {
        prefetch(weight.at(j) + term.weight, term.weight_ahead);
        w[j] = lanes.load(weight.at(j) + term.weight);
      });
      unroll<Channels>([&](auto c) GRADOPS_INLINE_LAMBDA {
        const V y = in_register(lanes.load(output.at(c) + term.output));
        unroll<Columns>([&](auto j) GRADOPS_INLINE_LAMBDA { sum[j][c] += w[j] * y; });
      });
    }
    unroll<Columns>([&](auto j) GRADOPS_INLINE_LAMBDA {
      Prefix<V>(kLanes<V>).store_rows(partial.at(j), partial.row_stride, sum[j], done > 0);
    });
  } while ((done += kTermsPerRun) < terms.size());
}

template <class V>
class Gather {
 public:
  explicit Gather(const AggregationParams& p)
      : p_(p),
        pitch_(round_up(p.window.columns.output, kLanes<V>)),
        bands_(aggregation_bands(p, p.window.rows.input)),
        readers_(p.window.rows),
        footprints_(find_footprints()),
        weights_(p.weight, bands_.workers(), p.window.taps(), Footprint::tallest(footprints_)),
        outputs_(p.output, bands_.workers(), block_size(p), Footprint::tallest(footprints_)),
        inputs_(p.input, bands_.workers(), block_size(p), bands_.rows()),
        partials_(bands_.workers(), block_size(p) * p.window.columns.kernel * pitch_),
        fold_(fold_columns<V>(p.window.columns, pitch_)) {
    const Lookahead lookahead = weight_lookahead<Acc>(p);
    for (int row = 0; row < p.window.rows.input; ++row) {
      const Footprint& footprint = footprints_[row / bands_.rows()];
      for (const auto [out, tap] : readers_.of(row)) {
        const int64_t plane = p.window.tap(tap, 0) * weights_.plane_stride();
        terms_.push_back({plane + footprint.offset(weights_, out), lookahead.from(out),
                          footprint.offset(outputs_, out)});
      }
    }
  }

  void run() const {
    bands_.run([&](const Band& band) {
      const Footprint& footprint = footprints_[band.row / bands_.rows()];
      const Tile<Acc> weight = footprint.read(weights_, band.worker, p_.weight[band.n][band.group]);
      for_each_channel_block(
          p_, bands_, band, [&](auto count, const auto& block, const auto& next) {
            const Tile<Acc> output = footprint.read(outputs_, band.worker, block.planes(p_.output));
            run_block<count>(block, next, weight, output);
          });
    });
  }

 private:
  using Acc = Lane<V>;

  template <int Channels>
  [[gnu::noinline]] void run_block(const ChannelBlock& block, const ChannelBlock& next,
                                   Tile<Acc> weight, Tile<Acc> output) const {
    const Band& band = block.band;
    const Axis &rows = p_.window.rows, &columns = p_.window.columns;
    const View<3> x = block.rows(p_.input);
    const Tile<Acc> input = inputs_.open(band.worker, x);
    const Tile<Acc> partial{partials_[band.worker], pitch_, columns.kernel * pitch_};
    const int top = lesser(next.band.row / rows.stride, rows.output);
    const Upcoming next_input(next.rows(p_.input), 1, columns.stride);
    const Upcoming next_output(next.planes(p_.output).slice(1, top, 0));

    for (int row = 0; row < band.rows; ++row) {
      const std::span<const Term> terms = readers_.select(std::span(terms_), band.row + row);
      for_each_vector<V>(columns.output, [&](int64_t column, auto lanes) GRADOPS_INLINE_LAMBDA {
        next_input.prefetch<Channels>(row, column);
        next_output.prefetch<Channels>(row / rows.stride, column);
        const auto sum = [&](auto count, int64_t j) GRADOPS_INLINE_LAMBDA {
          sum_terms<V, Channels, count>(terms, weight.from(j, 0, column), output.from(0, 0, column),
                                        partial.from(j, 0, column), lanes);
        };
        // Threes, but never a column left on its own, which would load as much as it multiplies.
        int j = 0;
        for (; j + 3 <= columns.kernel && j + 4 != columns.kernel; j += 3) sum(Int<3>{}, j);
        for (; j + 2 <= columns.kernel; j += 2) sum(Int<2>{}, j);
        if (j < columns.kernel) sum(Int<1>{}, j);
      });
      fold_.template apply<Channels>(partial.data, partial.row_stride, input.at(0, row),
                                     input.plane_stride);
    }
    inputs_.commit(band.worker, x);
  }

  std::vector<Footprint> find_footprints() const {
    std::vector<Footprint> footprints;
    for (int64_t row = 0, height = p_.window.rows.input; row < height; row += bands_.rows()) {
      std::vector<int> rows;
      for (const Reader& reader : readers_.of(row, lesser(bands_.rows(), height - row))) {
        rows.push_back(reader.out);
      }
      footprints.emplace_back(std::move(rows));
    }
    return footprints;
  }

  const AggregationParams& p_;
  int64_t pitch_;
  Bands bands_;
  Readers readers_;
  std::vector<Footprint> footprints_;
  Stage<Acc> weights_, outputs_, inputs_;
  Scratch<Acc> partials_;
  RowMap<V> fold_;
  std::vector<Term> terms_;  // One for each reader.
};

void gather(const AggregationParams& p) {
  dispatch_vector(p.input.dtype, p.window.columns.output, [&]<class V>(V) { Gather<V>(p).run(); });
}

}  // namespace

void aggregation_grad_input(const AggregationParams& p, Stream) {
  run_planar(p, Writes::kInput, gather);
}

}  // namespace gradops::aggregation
