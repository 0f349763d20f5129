// The loops that the output and the weight gradient share. Each is a microkernel, called here for
// every vector of one or two output rows of a block of channels.
#pragma once

#include "phase_sums.h"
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

template <class Acc, class Kernel>
class Sweep {
 public:
  explicit Sweep(const AggregationParams& p)
      : p_(p),
        bands_(output_bands(p)),
        patches_(p.window, p.input[0][0][0], bands_, block_size(p), p.depth.kernel),
        weights_(p, bands_),
        outputs_(p.output, bands_.workers(), 1, block_size(p), bands_.rows()),
        tap_runs_(TapRun::plan(p, patches_, weights_)),
        lookahead_(weights_.in_place() ? weight_lookahead(p) : Lookahead()),
        carried_(bands_.workers(),
                 carries() * p.phases() * p.taps() * bands_.rows() * p.window.columns.output) {}

  void run() const {
    bands_.run([&](const Band& band) {
      const Phased<Acc> weight = kWritesWeight ? weights_.open(band) : weights_.read(band);
      for_each_channel_block(p_, bands_, band,
                             [&](auto count, const auto& block, const auto& next) {
                               run_block<count>(block, next, weight);
                               if (carries()) carry(block, weight);
                             });
      if (!kWritesWeight) return;
      weights_.commit(band);
      if (!p_.phase_sums.data) return;
      const View<4> y = ChannelBlock{p_, band, 0, p_.group_size()}.rows(p_.output);
      add_phases(p_, band, weights_.probabilities(band), outputs_.open(band.worker, y));
    });
  }

 private:
  static constexpr bool kWritesWeight = Kernel::kWritesWeight;
  static constexpr int64_t kChannelsPerRun = kTermsPerRun * kMaxChannels;

  // Whether the weight's sum over channels takes more than one run of blocks.
  bool carries() const { return kWritesWeight && p_.group_size() > kChannelsPerRun; }

  // At the end of a run, adds the earlier runs to it, and sets the sum aside for the next.
  void carry(const ChannelBlock& block, const Phased<Acc>& weight) const {
    const int64_t end = block.first + block.count;
    if (end % kChannelsPerRun && end < p_.group_size()) return;
    Acc* carried = carried_[block.band.worker];
    for (int64_t plane = 0; plane < p_.phases() * p_.taps(); ++plane) {
      for (int64_t row = 0; row < block.band.rows; ++row) {
        Acc* sum = weight[plane / p_.taps()].at(plane % p_.taps(), row);
        for (int w = 0; w < p_.window.columns.output; ++w, ++carried) {
          *carried = end > kChannelsPerRun ? sum[w] += *carried : sum[w];
        }
      }
    }
  }

  template <int Channels>
  void run_block(const ChannelBlock& block, const ChannelBlock& next,
                 const Phased<Acc>& weight) const {
    const Band& band = block.band;
    for (int layer = 0; layer < p_.depth.kernel; ++layer) {
      const int z = p_.depth.source(p_.depth_of(band.slice), layer);
      if (z == Axis::kZero)
        patches_.clear(band, layer);
      else
        patches_.template pack<Channels>(band, block.planes(p_.input, z)[0], layer);
    }
    const View<4> y = block.rows(p_.output);
    const Phased<Acc> output = kWritesWeight ? outputs_.read(band.worker, y)  //
                                             : outputs_.open(band.worker, y);
    for (int phase = 0; phase < p_.phases(); ++phase) {
      run_phase<Channels>(block, next, phase, weight[phase], output[phase]);
    }
    if (!kWritesWeight) outputs_.commit(band.worker, y);
  }

  template <int Channels>
  [[gnu::noinline]] void run_phase(const ChannelBlock& block, const ChannelBlock& next, int phase,
                                   Tile<Acc> weight, Tile<Acc> output) const {
    const Band& band = block.band;
    const Axis &rows = p_.window.rows, &columns = p_.window.columns;
    const Tile<Acc> patch = patches_.tile(band);
    const int top = lesser(next.band.row * rows.stride, rows.input);
    const int z = p_.depth.source(p_.depth_of(next.band.slice), p_.depth.kernel - 1);
    const Upcoming next_input(next.planes(p_.input, greater(z, 0))[0].slice(1, top, 0), rows.stride,
                              columns.stride);
    // A vector of outputs spans a cache line for each phase.
    const Upcoming next_output(
        next.rows(p_.output)[0].slice(2, phase * kLanes<Vec<Acc>> / p_.phases(), 0));

    for_each_block<2, 1>(band.rows, [&](auto count, int64_t row) GRADOPS_INLINE_LAMBDA {
      const int64_t ahead = lookahead_.from(band.row + row);
      for_each_row_vector<Vec<Acc>>(
          columns.output, [&]<class V>(int64_t column, Prefix<V> lanes) GRADOPS_INLINE_LAMBDA {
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
  }

  const AggregationParams& p_;
  Bands bands_;
  Patch<Acc> patches_;
  BandWeights<Acc> weights_;
  OutputStage<Acc> outputs_;
  std::vector<TapRun> tap_runs_;
  Lookahead lookahead_;
  Scratch<Acc> carried_;
};

template <class Kernel>
void sweep(const AggregationParams& p) {
  dispatch_accumulator(p.input.dtype, [&]<class Acc>(Acc) { Sweep<Acc, Kernel>(p).run(); });
}

}  // namespace gradops::aggregation
