// How aggregation's three kernels walk a group: band by band, in blocks of channels that share each
// load of a weight.
#pragma once

#include <gradops/cpu/tile.h>

#include "../params.h"
#include "bands.h"
#include "prefetch.h"

namespace gradops::aggregation {

inline constexpr int kMaxChannels = kVectorRegisters / 4;

inline int64_t block_size(const AggregationParams& p) {
  return lesser(p.group_size(), kMaxChannels);
}

inline Bands aggregation_bands(const AggregationParams& p, int64_t height) {
  const double row = greater(p.output.size[3], p.input.size[3]);
  const double planes = p.window.taps() + 2 * block_size(p);
  const double bytes = p.input.dtype == DType::kFloat64 ? 8 : 4;
  return {p.batch(), p.groups(), height, planes * row * bytes,
          p.output.numel() * (p.window.taps() + 8.0) / 8};
}

template <class Acc>
Lookahead weight_lookahead(const AggregationParams& p) {
  return is_tiled<Acc>(p.weight) ? Lookahead(p.weight) : Lookahead();
}

// `count` channels of a band's group, from its `first`-th on.
struct ChannelBlock {
  Band band;
  int64_t groups, first, count;

  View<3> planes(const View<4>& features) const {
    return features[band.n].slice(0, band.group + first * groups, count, groups);
  }

  View<3> rows(const View<4>& features) const {
    return planes(features).slice(1, band.row, band.rows);
  }
};

// Calls f(Int<count>, block, the block after it) for each block of the band.
template <class F>
void for_each_channel_block(const AggregationParams& p, const Bands& bands, const Band& band,
                            F&& f) {
  const int64_t size = p.group_size();
  for_each_block<kMaxChannels, 4, 3, 2, 1>(size, [&](auto count, int64_t first) {
    const ChannelBlock block{band, p.groups(), first, count};
    const bool is_last = first + count == size;
    f(count, block,
      ChannelBlock{is_last ? bands.after(band) : band, p.groups(), is_last ? 0 : first + count, 1});
  });
}

}  // namespace gradops::aggregation
