// weight[g, t, h, w] = sum over the channels c of group g of output[c, h, w] * input[c, tap t of (h, w)]
#include "bands.h"
#include "tap_order.h"

namespace gradops::aggregation {
namespace {

// Every tap of `Rows` whole rows, summed over `Channels` channels whose outputs stay in registers.
template <class V, int Channels, int Rows>
void correlate_rows(const TapOrder& order, Tile<Lane<V>> patch, Tile<Lane<V>> weight,
                    Tile<Lane<V>> output, int64_t width, int64_t ahead, bool accumulate) {
  for_each_vector<V>(width, [&](int64_t column, auto lanes) GRADOPS_INLINE_LAMBDA {
    V y[Rows][Channels];
    unroll<Rows * Channels>([&](auto k) GRADOPS_INLINE_LAMBDA {
      constexpr int r = k / Channels, c = k % Channels;
      y[r][c] = lanes.load(output.at(c, r, column));
    });
    order.visit<Rows>(patch.row_stride, [&](int64_t offset, const auto& step, auto first,
                                            auto count) GRADOPS_INLINE_LAMBDA {
      V sum[count];
      unroll<Channels>([&](auto c) GRADOPS_INLINE_LAMBDA {
        const V x = load_once<V>(patch.at(c, 0, column + offset));
        unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
          sum[r] = c == 0 ? y[first + r][c] * x : sum[r] + y[first + r][c] * x;
        });
      });
      unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
        Lane<V>* address = weight.at(step.tap[first + r], first + r, column);
        prefetch(address, ahead);
        lanes.store(address, accumulate ? sum[r] + lanes.load(address) : sum[r]);
      });
    });
  });
}

template <class V>
void correlate(const AggregationParams& p) {
  using Acc = Lane<V>;
  const int64_t width = p.window.columns.output, block = lesser(p.group_size(), kMaxChannels);
  const Bands bands = aggregation_bands(p, p.window.rows.output);
  const Patch<Acc> patches(p.window, p.input, bands.workers(), block, bands.rows());
  const Stage<Acc> weights(p.weight, bands.workers(), p.window.taps(), bands.rows());
  const Stage<Acc> outputs(p.output, bands.workers(), block, bands.rows());
  const TapOrder order(p.window, patches);
  const Lookahead lookahead(p.weight);

  bands.run(is_channels_last(p.input), [&](const Band& band) {
    const View<3> w = p.weight[band.n][band.group].slice(1, band.row, band.rows);
    const Tile<Acc> weight = weights.open(band.worker, w);
    for_each_channel_block(p.group_size(), [&](auto channels, int64_t first) {
      const View<3> x = channels_of(p.input, band, p.groups(), first, channels);
      const View<3> y =
          channels_of(p.output, band, p.groups(), first, channels).slice(1, band.row, band.rows);
      const Tile<Acc> patch = patches.template pack<channels>(band.worker, x, band.row);
      const Tile<Acc> output = outputs.read(band.worker, y);
      for_each_block<2, 1>(band.rows, [&](auto rows, int64_t row) {
        const int64_t ahead = weights.in_place() ? lookahead.from(band.row + row) : 0;
        correlate_rows<V, channels, rows>(order, patch.from(0, row), weight.from(0, row),
                                          output.from(0, row), width, ahead, first > 0);
      });
    });
    weights.commit(band.worker, w);
  });
}

}  // namespace

void aggregation_grad_weight(const AggregationParams& p, Stream) {
  dispatch_vector(p.input.dtype, p.window.columns.output, [&]<class V>(V) { correlate<V>(p); });
}

}  // namespace gradops::aggregation
