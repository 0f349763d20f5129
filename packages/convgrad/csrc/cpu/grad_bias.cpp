#include <gradops/conv/engine.h>
#include <gradops/conv/stencil.h>
#include <gradops/core/sum.h>
#include <gradops/cpu/runtime.h>
#include <gradops/cpu/simd.h>

#include "../params.h"

namespace gradops::convgrad {
namespace {

// Shorter ones would leave most lanes empty.
constexpr int64_t kLongRow = 32;

template <class T>
void sum_rows(const GradBiasParams& p) {
  using V = cpu::Vec<Accumulator<T>>;
  constexpr int64_t kRun = kTermsPerRun * cpu::kLanes<V>;
  const View<5>& dy = p.grad_output;
  const int64_t set_size = dy.size[0] / p.sets(), length = dy.size[4];

  const int64_t workers = cpu::workers_for(dy.numel() / 4);
  cpu::parallel_for(workers, p.grad_bias.size[0], [&](int64_t, int64_t index) {
    const int64_t first = index / dy.size[1] * set_size, channel = index % dy.size[1];
    Sums<double> total;
    conv::for_each_index({set_size, dy.size[2], dy.size[3], ceil_div(length, kRun)}, [&](auto at) {
      const T* const row = dy.at<const T>(first + at[0], channel, at[1], at[2], at[3] * kRun);
      V sum{};
      cpu::for_each_vector_split<V>(lesser(kRun, length - at[3] * kRun),
                                    [&](int64_t k, auto lanes) {
                                      cpu::prefetch(row + k, length > kRun ? kRun : dy.stride[0]);
                                      sum += lanes.load(row + k);
                                    });
      total.add(cpu::lane_sum(sum));
    });
    *p.grad_bias.at<T>(index) = narrow<T>(total.total());
  });
}

// A bias is the weight of a 1x1 convolution of a channel of ones, which serves for any layout.
template <class T>
void convolve_ones(const GradBiasParams& p) {
  const View<5>& dy = p.grad_output;
  T one = narrow<T>(1);
  conv::write_weight({
      .axis = {{dy.size[2], dy.size[2]}, {dy.size[3], dy.size[3]}, {dy.size[4], dy.size[4]}},
      .groups = 1,
      .sets = p.sets(),
      .input = {&one, dy.dtype, {dy.size[0], 1, dy.size[2], dy.size[3], dy.size[4]}, {}},
      .weight = {p.grad_bias.data, dy.dtype, {p.grad_bias.size[0], 1, 1, 1, 1}, {1}},
      .output = dy,
      .bias = {},
  });
}

}  // namespace

void grad_bias(const GradBiasParams& p, Stream) {
  const View<5>& dy = p.grad_output;
  dispatch(dy.dtype, [&]<class T>(T) {
    dy.stride[4] == 1 && dy.size[4] >= kLongRow ? sum_rows<T>(p) : convolve_ones<T>(p);
  });
}

}  // namespace gradops::convgrad
