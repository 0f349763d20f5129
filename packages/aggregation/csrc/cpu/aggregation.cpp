// output[c, h, w] = sum over taps t of weight[group of c, t, h, w] * input[c, tap t of (h, w)]
#include "planar.h"
#include "sweep.h"

namespace gradops::aggregation {
namespace {

// The sums stay in registers while the taps pass. Each weight is loaded once for all the channels.
struct Aggregate {
  static constexpr bool kWritesWeight = false;

  template <class V, int Channels, int Rows>
  static GRADOPS_INLINE void apply(const Site<V>& site) {
    const Pointers<Lane<V>, Channels> patch(site.patch.data, site.patch.plane_stride);
    V sum[Rows][Channels] = {};
    site.taps.template visit<Rows>([&](auto step, auto first, auto count) GRADOPS_INLINE_LAMBDA {
      V w[count];
      unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA {
        prefetch(site.weight + step.weight[first + r], site.weight_ahead);
        w[r] = site.lanes.load(site.weight + step.weight[first + r]);
      });
      unroll<Channels>([&](auto c) GRADOPS_INLINE_LAMBDA {
        const V x = load<V>(patch.at[c] + step.patch), shared = count > 1 ? in_register(x) : x;
        unroll<count>([&](auto r) GRADOPS_INLINE_LAMBDA { sum[first + r][c] += w[r] * shared; });
      });
    });
    unroll<Rows>([&](auto r) GRADOPS_INLINE_LAMBDA {
      site.lanes.store_rows(site.output.at(0, r), site.output.plane_stride, sum[r], site.add);
    });
  }
};

}  // namespace

void aggregation(const AggregationParams& p, Stream) {
  run_planar(p, Writes::kOutput, sweep<Aggregate>);
}

}  // namespace gradops::aggregation
