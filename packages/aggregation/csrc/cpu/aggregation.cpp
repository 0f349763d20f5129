// output[c, h, w] = sum over taps t of weight[c mod G, t, h, w] * input[c, tap t of (h, w)]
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
    site.order.template visit<Rows>([&](auto step, auto first, auto count) GRADOPS_INLINE_LAMBDA {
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
    unroll<Rows * Channels>([&](auto k) GRADOPS_INLINE_LAMBDA {
      constexpr int r = k / Channels, c = k % Channels;
      site.lanes.store(site.output.at(c, r), sum[r][c]);
    });
  }
};

}  // namespace

void aggregation(const AggregationParams& p, Stream) { sweep<Aggregate>(p); }

}  // namespace gradops::aggregation
