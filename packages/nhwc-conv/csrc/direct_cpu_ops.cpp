// The small steps around a fused model's kernels. Each would take torch several ops.
#include <gradops/cpu/tile.h>
#include <gradops/torch/device.h>

#include <cmath>
#include <tuple>
#include <vector>

#include "norm_operands.h"

namespace gradops::nhwc_conv {
namespace {

View<3> as_row(const Tensor& tensor, const char* name, int64_t channels, const Tensor& like) {
  check_same_device(tensor, name, like, "the first tensor");
  check_shape(tensor, name, {channels});
  const View<1> view = view_of<1>(tensor, name);
  return {view.data, view.dtype, {1, 1, channels}, {0, 0, view.stride[0]}};
}

// One value for each channel, from a tensor of any dtype that fits in T, or else `absent`.
template <class T>
std::vector<T> read(const OptionalTensor& tensor, const char* name, int64_t channels,
                    const Tensor& like, T absent = 0) {
  if (!tensor) return std::vector<T>(channels, absent);
  const View<3> row = as_row(*tensor, name, channels, like);
  check(size_of(row.dtype) <= int64_t(sizeof(T)), name, " must be no wider than float32");
  std::vector<T> values(channels);
  cpu::copy(row, cpu::Tile<T>{values.data(), channels, channels});
  return values;
}

template <class T>
Tensor as_tensor(const std::vector<T>& values, const Operands& operands) {
  const auto [tensor, view] = operands.new_per_channel(values.size(), true);
  std::copy(values.begin(), values.end(), view.template at<T>());
  return tensor;
}

// Returns the scale and the shift that stand for adding `added` and then the norm, and what the
// gradients need: added - mean, and the inverse deviation. They have x's accumulator's dtype.
std::tuple<Tensor, Tensor, Tensor, Tensor> fold_norm_op(Tensor x, Tensor mean, Tensor variance,
                                                        OptionalTensor weight, OptionalTensor bias,
                                                        OptionalTensor added, double eps) {
  const Operands operands(x, "x");
  const int64_t channels = view_of<1>(mean, "mean").size[0];
  std::tuple<Tensor, Tensor, Tensor, Tensor> result;
  dispatch_accumulator(operands.first().dtype, [&]<class T>(T) {
    const auto means = read<T>(mean, "mean", channels, x);
    auto inverse_deviation = read<T>(variance, "variance", channels, x);
    auto scale = read<T>(weight, "weight", channels, x, 1);
    auto shift = read<T>(bias, "bias", channels, x);
    auto centred = read<T>(added, "added", channels, x);
    for (int64_t k = 0; k < channels; ++k) {
      inverse_deviation[k] = 1 / std::sqrt(inverse_deviation[k] + T(eps));
      scale[k] *= inverse_deviation[k];
      centred[k] -= means[k];
      shift[k] += centred[k] * scale[k];
    }
    result = {as_tensor(scale, operands), as_tensor(shift, operands), as_tensor(centred, operands),
              as_tensor(inverse_deviation, operands)};
  });
  return result;
}

// Whether a mean is more than that many deviations from zero.
bool is_off_centre_op(Tensor mean, Tensor variance, double eps, double deviations) {
  const int64_t channels = view_of<1>(mean, "mean").size[0];
  const auto means = read<double>(mean, "mean", channels, mean);
  const auto variances = read<double>(variance, "variance", channels, mean);
  bool is_off = false;
  for (int64_t k = 0; k < channels; ++k) {
    is_off |= means[k] * means[k] > deviations * deviations * (variances[k] + eps);
  }
  return is_off;
}

// Sets running = running * (1 - momentum) + batch * factor, as _norm/running.py does.
template <class T>
void update(const Tensor& running, const char* name, const double* batch, double factor,
            double momentum, const Tensor& x) {
  const int64_t channels = x.size(3);
  auto values = read<T>(running, name, channels, x);
  for (int64_t k = 0; k < channels; ++k) values[k] = batch[k] * factor + values[k] * (1 - momentum);
  running.mutable_data_ptr();  // A lazily cloned tensor must get memory of its own first.
  cpu::copy(cpu::Tile<T>{values.data(), channels, channels}, as_row(running, name, channels, x));
}

// Returns copies of the weight and the bias, and the mean and the variance to normalise with: those
// of the "batch", which also move the running statistics, of each "sample", or the "given" ones.
std::tuple<Tensor, Tensor, Tensor, Tensor> prepare_norm_op(
    Tensor x, OptionalTensor weight, OptionalTensor bias, OptionalTensor running_mean,
    OptionalTensor running_var, Text statistics, int64_t groups, double momentum) {
  const Operands operands(x, "x");
  const int64_t channels = x.size(3);
  const bool is_given = statistics == "given", per_sample = statistics == "sample";
  check(x.numel() > 0 && running_mean.has_value() == running_var.has_value(),
        "x must have elements, and the running statistics must be given together");
  check(running_mean ? groups == channels && !per_sample : !is_given,
        "only a batch norm takes running statistics, and it needs them unless it trains");

  Tensor gain, shift, mean, variance;
  MomentsParams p{};
  p.x = operands.first();
  p.grouping = describe_grouping(p.x, per_sample ? x.size(0) : 1, groups);
  std::tie(mean, p.mean) = new_doubles({p.grouping.sets, groups}, x);
  std::tie(variance, p.variance) = new_doubles({p.grouping.sets, groups}, x);
  join_rows({&p.x});
  if (!is_given) moments(p, nullptr);

  dispatch_accumulator(p.x.dtype, [&]<class T>(T) {
    gain = as_tensor(read<T>(weight, "weight", channels, x, 1), operands);
    shift = as_tensor(read<T>(bias, "bias", channels, x), operands);
    if (is_given) {
      std::ranges::copy(read<T>(running_mean, "running_mean", channels, x), p.mean);
      std::ranges::copy(read<T>(running_var, "running_var", channels, x), p.variance);
    } else if (running_mean) {
      const double count = p.grouping.pixels, unbiased = momentum * count / (count - 1);
      update<T>(*running_mean, "running_mean", p.mean, momentum, momentum, x);
      update<T>(*running_var, "running_var", p.variance, unbiased, momentum, x);
    }
  });
  return {gain, shift, mean, variance};
}

// Returns a contiguous copy of a batch of matrices, which is fastest if they are transposed.
Tensor contiguous_op(Tensor x) {
  const View<3> from = view_of<3>(x, "x");
  const Tensor result = empty(x.sizes(), x.scalar_type(), x);
  if (from.numel() == 0) return result;
  const View<3> to = view_of<3>(result, "the result");
  const int64_t width = lesser(from.size[2], 128), height = 64 * (128 / width);
  const int64_t rows = ceil_div(from.size[1], height), columns = ceil_div(from.size[2], width);
  const int64_t tasks = from.size[0] * rows * columns;
  const int64_t workers = lesser(cpu::workers_for(from.numel() / 2), tasks);
  dispatch_accumulator(from.dtype, [&]<class T>(T) {
    const bool is_staged = from.dtype != kDTypeOf<T>;
    const cpu::Scratch<T> scratch(workers, is_staged ? height * width : 0);
    cpu::parallel_for(workers, tasks, [&](int64_t worker, int64_t task) {
      const int64_t row = task / columns % rows * height, column = task % columns * width;
      // A tile's planes are the block's rows.
      const auto block = [&](const View<3>& view) {
        const View<2> part = view[task / columns / rows]
                                 .slice(0, row, lesser(height, view.size[1] - row))
                                 .slice(1, column, lesser(width, view.size[2] - column));
        return View<3>{part.data,
                       part.dtype,
                       {part.size[0], 1, part.size[1]},
                       {part.stride[0], 0, part.stride[1]}};
      };
      const View<3> target = block(to);
      const cpu::Tile<T> tile = is_staged ? cpu::Tile<T>{scratch[worker], width, 0}
                                          : cpu::Tile<T>{target.at<T>(), target.stride[0], 0};
      cpu::copy(block(from), tile);
      if (is_staged) cpu::copy(tile, target);
    });
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(nhwc_conv, CPU, library) {
  library.impl("_native_fold_norm", TORCH_BOX(&fold_norm_op));
  library.impl("_native_is_off_centre", TORCH_BOX(&is_off_centre_op));
  library.impl("_native_prepare_norm", TORCH_BOX(&prepare_norm_op));
  library.impl("_native_contiguous", TORCH_BOX(&contiguous_op));
}

}  // namespace gradops::nhwc_conv
