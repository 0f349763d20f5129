// weight[g, t, h, w] = sum over the channels c of group g of
//                      output[c, h, w] * input[c, tap t of (h, w)]
#include "planar.h"
#include "sweep.h"

namespace gradops::aggregation {
namespace {

// The outputs stay in registers while the taps pass. Later blocks of channels add to the first.
struct Correlate {
  static constexpr bool kWritesWeight = true;

  template <class V, int Channels, int Rows>
  static GRADOPS_INLINE void apply(const Site<V>& site) {
    V y[Rows][Channels];
    unroll<Rows * Channels>([&](auto k) GRADOPS_INLINE_LAMBDA {
      constexpr int r = k / Channels, c = k % Channels;
      y[r][c] = site.lanes.load(site.output.at(c, r));
    });
    const Pointers<Lane<V>, Channels> patch(site.patch.data, site.patch.plane_stride);
    site.taps.template visit<Rows>([&](auto step, auto first, auto count) GRADOPS_INLINE_LAMBDA {
      V sum[count];
      unroll<Channels>([&](auto c) GRADOPS_INLINE_LAMBDA {
        const V x = load<V>(patch.at[c] + step.patch), shared = count > 1 ? in_register(x) : x;
        unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
          sum[r] = c == 0 ? y[first + r][c] * shared : sum[r] + y[first + r][c] * shared;
        });
      });
      unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
        Lane<V>* weight = site.weight + step.weight[first + r];
        prefetch(weight, site.weight_ahead);
        site.lanes.store(weight, site.add ? sum[r] + site.lanes.load(weight) : sum[r]);
      });
    });
  }
};

}  // namespace

void aggregation_grad_weight(const AggregationParams& p, Stream) {
  run_planar(p, Writes::kWeight, sweep<Correlate>);
}

}  // namespace gradops::aggregation
