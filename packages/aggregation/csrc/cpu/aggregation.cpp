// output[c, h, w] = sum over taps t of weight[c mod G, t, h, w] * input[c, tap t of (h, w)]
#include "bands.h"
#include "tap_order.h"

namespace gradops::aggregation {
namespace {

// `Rows` whole rows of `Channels` channels. Each weight is loaded once for all the channels.
template <class V, int Channels, int Rows>
void aggregate_rows(const TapOrder& order, Tile<Lane<V>> patch, Tile<Lane<V>> weight,
                    Tile<Lane<V>> output, int64_t width, int64_t ahead) {
  for_each_vector<V>(width, [&](int64_t column, auto lanes) GRADOPS_INLINE_LAMBDA {
    V sum[Rows][Channels] = {};
    order.visit<Rows>(patch.row_stride, [&](int64_t offset, const auto& step, auto first,
                                            auto count) GRADOPS_INLINE_LAMBDA {
      V w[count];
      unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
        const Lane<V>* address = weight.at(step.tap[first + r], first + r, column);
        prefetch(address, ahead);
        w[r] = lanes.load(address);
      });
      unroll<Channels>([&](auto c) GRADOPS_INLINE_LAMBDA {
        const V x = load_once<V>(patch.at(c, 0, column + offset));
        unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA { sum[first + r][c] += w[r] * x; });
      });
    });
    unroll<Rows * Channels>([&](auto k) GRADOPS_INLINE_LAMBDA {
      constexpr int r = k / Channels, c = k % Channels;
      lanes.store(output.at(c, r, column), sum[r][c]);
    });
  });
}

template <class V>
void aggregate(const AggregationParams& p) {
  using Acc = Lane<V>;
  const int64_t width = p.window.columns.output, block = lesser(p.group_size(), kMaxChannels);
  const Bands bands = aggregation_bands(p, p.window.rows.output);
  const Patch<Acc> patches(p.window, p.input, bands.workers(), block, bands.rows());
  const Stage<Acc> weights(p.weight, bands.workers(), p.window.taps(), bands.rows());
  const Stage<Acc> outputs(p.output, bands.workers(), block, bands.rows());
  const TapOrder order(p.window, patches);
  const Lookahead lookahead(p.weight);

  bands.run(is_channels_last(p.input), [&](const Band& band) {
    const Tile<Acc> weight =
        weights.read(band.worker, p.weight[band.n][band.group].slice(1, band.row, band.rows));
    for_each_channel_block(p.group_size(), [&](auto channels, int64_t first) {
      const View<3> x = channels_of(p.input, band, p.groups(), first, channels);
      const View<3> y =
          channels_of(p.output, band, p.groups(), first, channels).slice(1, band.row, band.rows);
      const Tile<Acc> patch = patches.template pack<channels>(band.worker, x, band.row);
      const Tile<Acc> output = outputs.open(band.worker, y);
      for_each_block<2, 1>(band.rows, [&](auto rows, int64_t row) {
        const int64_t ahead = weights.in_place() ? lookahead.from(band.row + row) : 0;
        aggregate_rows<V, channels, rows>(order, patch.from(0, row), weight.from(0, row),
                                          output.from(0, row), width, ahead);
      });
      outputs.commit(band.worker, y);
    });
  });
}

}  // namespace

void aggregation(const AggregationParams& p, Stream) {
  dispatch_vector(p.input.dtype, p.window.columns.output, [&]<class V>(V) { aggregate<V>(p); });
}

}  // namespace gradops::aggregation
