// The passes of params.h. A task is a run of pixels, and vectors run along their channels.
#include <gradops/core/relu.h>
#include <gradops/cpu/column_sums.h>

#include "../params.h"

namespace gradops::nhwc_conv {
namespace {

constexpr int64_t kRunPixels = kTermsPerRun;

int64_t workers_for(const View<4>& features) { return cpu::workers_for(features.numel() / 4); }

// Calls f(worker, run), where run(features) gives that tensor's (pixels, channels) of a task.
template <class F>
void for_each_run(const View<4>& shape, F&& f) {
  const int64_t height = shape.size[1], width = shape.size[2], runs = ceil_div(width, kRunPixels);
  const int64_t tasks = shape.size[0] * height * runs;
  cpu::parallel_for(workers_for(shape), tasks, [&](int64_t worker, int64_t task) {
    const int64_t row = task / runs, first = task % runs * kRunPixels;
    f(worker, [&](const View<4>& features) {
      return features[row / height][row % height].slice(0, first, lesser(kRunPixels, width - first));
    });
  });
}

// Calls f(pixel, channel, that channel among the padded ones, lanes) for each vector.
template <class V, class F>
GRADOPS_INLINE void for_each_vector(int64_t pixels, const Channels channels, F&& f) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    for (int64_t group = 0; group < channels.groups; ++group) {
      cpu::for_each_vector_split<V>(channels.real, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
        f(pixel, group * channels.real + k, group * channels.padded + k, lanes);
      });
    }
  }
}

template <class T, class V, int Rank, class... Index>
GRADOPS_INLINE V read(const View<Rank>& view, cpu::Prefix<V> lanes, Index... index) {
  return lanes.load(view.template at<const T>(index...), view.stride[Rank - 1]);
}

template <class T>
void finish_as(const FinishParams& p) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  for_each_run(p.y, [&](int64_t, auto run) {
    const View<2> sums = run(p.sums), residual = run(p.residual), y = run(p.y);
    const View<1> scale = p.scale, bias = p.bias;
    const bool rectifies = p.relu;
    for_each_vector<V>(y.size[0], p.channels, [&](int64_t pixel, int64_t k, int64_t padded, auto lanes) GRADOPS_INLINE_LAMBDA {
      V value = read<T>(sums, lanes, pixel, padded);
      if (scale.data) value *= read<Acc>(scale, lanes, k);
      if (bias.data) value += read<Acc>(bias, lanes, k);
      if (residual.data) value += read<T>(residual, lanes, pixel, k);
      lanes.store(y.at<T>(pixel) + k, rectifies ? relu(value) : value);
    });
  });
}

template <class T>
void gate_as(const GateParams& p) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  const int64_t channels = p.grad_output.size[3], workers = workers_for(p.grad_output);
  const int64_t summed = p.grad_bias.data ? channels : 0;
  const cpu::ColumnSums bias_sums(workers, summed);
  const cpu::Scratch<Acc> tiles(workers, kRunPixels * summed);

  for_each_run(p.grad_output, [&](int64_t worker, auto run) {
    const View<2> dy = run(p.grad_output), y = run(p.y);
    const View<2> sums = run(p.grad_sums), residual = run(p.grad_residual);
    const View<1> scale = p.scale;
    Acc* const tile = summed ? tiles[worker] : nullptr;
    if (sums.data && sums.size[1] > channels) memset(sums.data, 0, sums.numel() * sizeof(T));
    for_each_vector<V>(dy.size[0], p.channels, [&](int64_t pixel, int64_t k, int64_t padded, auto lanes) GRADOPS_INLINE_LAMBDA {
      V value = read<T>(dy, lanes, pixel, k);
      if (y.data) value = gated(value, read<T>(y, lanes, pixel, k));
      if (tile) lanes.store(tile + pixel * channels + k, value);
      if (residual.data) lanes.store(residual.at<T>(pixel) + k, value);
      if (!sums.data) return;
      if (scale.data) value *= read<Acc>(scale, lanes, k);
      lanes.store(sums.at<T>(pixel) + padded, value);
    });
    bias_sums.add(worker, 0, summed, tile, dy.size[0], channels);
  });
  for (int64_t k = 0; k < summed; ++k) *p.grad_bias.at<Acc>(k) = bias_sums.total(k);
}

}  // namespace

void finish(const FinishParams& p, Stream) {
  dispatch(p.y.dtype, [&]<class T>(T) { finish_as<T>(p); });
}

void gate(const GateParams& p, Stream) {
  dispatch(p.grad_output.dtype, [&]<class T>(T) { gate_as<T>(p); });
}

}  // namespace gradops::nhwc_conv
