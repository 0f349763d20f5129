// The loops that the output and the weight gradient share. Each is a microkernel, called here for
// every vector of one or two output rows of a block of channels.
#pragma once

#include "channels.h"
#include "tap_order.h"

namespace gradops::aggregation {

// Where a microkernel works: each pointer is at the same output pixel.
template <class V>
struct Site {
  const TapRun& taps;
  Tile<Lane<V>> patch, output;
  Lane<V>* weight;
  int64_t weight_ahead;
  Prefix<V> lanes;
  bool add;  // To what is there: the result is a later part of a sum.
};

template <class V, class Kernel>
class Sweep {
 public:
  explicit Sweep(const AggregationParams& p)
      : p_(p),
        bands_(aggregation_bands(p, p.window.rows.output)),
        patches_(p.window, p.input, bands_, block_size(p)),
        weights_(p.weight, bands_.workers(), p.window.taps(), bands_.rows()),
        outputs_(p.output, bands_.workers(), block_size(p), bands_.rows()),
        tap_runs_(TapRun::plan(p.window, patches_, weights_)),
        lookahead_(weight_lookahead<Acc>(p)),
        carried_(bands_.workers(),
                 carries() ? p.window.taps() * bands_.rows() * p.window.columns.output : 0) {}

  void run() const {
    bands_.run([&](const Band& band) {
      const View<3> w = p_.weight[band.n][band.group].slice(1, band.row, band.rows);
      const Tile<Acc> weight = kWritesWeight ? weights_.open(band.worker, w)  //
                                             : weights_.read(band.worker, w);
      for_each_channel_block(p_, bands_, band,
                             [&](auto count, const auto& block, const auto& next) {
                               run_block<count>(block, next, weight);
                               if (carries()) carry(block, weight);
                             });
      if (kWritesWeight) weights_.commit(band.worker, w);
    });
  }

 private:
  using Acc = Lane<V>;
  static constexpr bool kWritesWeight = Kernel::kWritesWeight;
  static constexpr int64_t kChannelsPerRun = kTermsPerRun * kMaxChannels;

  // Whether the weight's sum over channels takes more than one run of blocks.
  bool carries() const { return kWritesWeight && p_.group_size() > kChannelsPerRun; }

  // At the end of a run, adds the earlier runs to it, and sets the sum aside for the next.
  void carry(const ChannelBlock& block, Tile<Acc> weight) const {
    const int64_t end = block.first + block.count;
    if (end % kChannelsPerRun && end < p_.group_size()) return;
    Acc* carried = carried_[block.band.worker];
    for (int64_t tap = 0; tap < p_.window.taps(); ++tap) {
      for (int64_t row = 0; row < block.band.rows; ++row) {
        Acc* sum = weight.at(tap, row);
        for (int w = 0; w < p_.window.columns.output; ++w, ++carried) {
          *carried = end > kChannelsPerRun ? sum[w] += *carried : sum[w];
        }
      }
    }
  }

  template <int Channels>
  [[gnu::noinline]] void run_block(const ChannelBlock& block, const ChannelBlock& next,
                                   Tile<Acc> weight) const {
    const Band& band = block.band;
    const Axis &rows = p_.window.rows, &columns = p_.window.columns;
    const View<3> y = block.rows(p_.output);
    const Tile<Acc> patch = patches_.template pack<Channels>(band, block.planes(p_.input));
    const Tile<Acc> output = kWritesWeight ? outputs_.read(band.worker, y)  //
                                           : outputs_.open(band.worker, y);
    const int top = lesser(next.band.row * rows.stride, rows.input);
    const Upcoming next_input(next.planes(p_.input).slice(1, top, 0), rows.stride, columns.stride);
    const Upcoming next_output(next.rows(p_.output));

    for_each_block<2, 1>(band.rows, [&](auto count, int64_t row) GRADOPS_INLINE_LAMBDA {
      const int64_t ahead = lookahead_.from(band.row + row);
      for_each_vector<V>(columns.output, [&](int64_t column, auto lanes) GRADOPS_INLINE_LAMBDA {
        unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
          next_input.prefetch<Channels>(row + r, column);
          next_output.prefetch<Channels>(row + r, column);
        });
        for (const TapRun& taps : tap_runs_) {
          const bool add =
              kWritesWeight ? block.first % kChannelsPerRun > 0 : &taps != tap_runs_.data();
          Kernel::template apply<V, Channels, count>(
              {taps, patch.from(0, row, column), output.from(0, row, column),
               weight.at(0, row, column), ahead, lanes, add});
        }
      });
    });
    if (!kWritesWeight) outputs_.commit(band.worker, y);
  }

  const AggregationParams& p_;
  Bands bands_;
  Patch<Acc> patches_;
  Stage<Acc> weights_, outputs_;
  std::vector<TapRun> tap_runs_;
  Lookahead lookahead_;
  Scratch<Acc> carried_;
};

template <class Kernel>
void sweep(const AggregationParams& p) {
  dispatch_vector(p.input.dtype, p.window.columns.output,
                  [&]<class V>(V) { Sweep<V, Kernel>(p).run(); });
}

}  // namespace gradops::aggregation
