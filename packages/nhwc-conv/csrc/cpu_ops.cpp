// The ops of _native.py that only the CPU has: whole layers.
#include <gradops/cpu/range_flags.h>
#include <gradops/torch/convolution.h>
#include <gradops/torch/device.h>

#include <cmath>
#include <tuple>

#include "cpu/layer.h"
#include "norm_operands.h"

namespace gradops::nhwc_conv {
namespace {

using conv::Shape;

Shape channels_second(Sizes shape) { return {shape[0], shape[3], shape[1], shape[2]}; }

// Checks the geometry. Returns the layer, whose tensors are still unset, and the shape of y.
std::pair<Layer, Shape> describe(Sizes x, Sizes weight, Sizes stride, Sizes padding, Sizes dilation,
                                 int64_t groups) {
  check_list(x, "the shape of x", 4, 1, conv::kMaxSide);
  check_list(weight, "the shape of weight", 4, 1, conv::kMaxSide);
  const auto [geometry, y] = conv::describe(channels_second(x), channels_second(weight),
                                            {stride, padding, dilation, groups, PadMode::kZeros});
  return {{geometry, {}, false}, {y[0], y[2], y[3], y[1]}};
}

// Runs a layer's kernels, and returns whether the scale may have spoilt the result. The
// kernels multiply the weight by the scale first, which can overflow or underflow where the
// reference's order would not. They also skip taps that read padding, where a scale that is
// not finite would give NaN.
template <class F>
bool leaves_range(const View<1>& scale, F&& kernels) {
  cpu::take_range_flags();
  kernels();
  if (!scale.data) return false;
  bool is_finite = true;
  dispatch_accumulator(scale.dtype, [&]<class T>(T) {
    for (int64_t k = 0; k < scale.size[0]; ++k) is_finite &= std::isfinite(*scale.at<T>(k));
  });
  return cpu::take_range_flags() || !is_finite;
}

std::tuple<Tensor, bool> conv2d_op(Tensor x, Tensor weight, OptionalTensor bias,
                                   OptionalTensor scale, OptionalTensor residual, Sizes stride,
                                   Sizes padding, Sizes dilation, int64_t groups, bool relu) {
  const Operands operands(x, "x");
  check(weight.defined(), "weight must be a tensor, but is None");
  auto [layer, shape] = describe(x.sizes(), weight.sizes(), stride, padding, dilation, groups);
  layer.relu = relu;
  layer.tensors = {operands.first(),
                   operands.features(weight, "weight", weight.sizes()),
                   operands.per_channel(bias, "bias", shape[3]),
                   operands.per_channel(scale, "scale", shape[3]),
                   operands.features(residual, "residual", shape),
                   {}};
  Tensor y;
  std::tie(y, layer.tensors.y) = operands.new_features(shape);
  return {y, leaves_range(layer.tensors.scale, [&] { forward(layer); })};
}

// The arguments are named as for the ordinary convolution that runs the other way, so this
// reads y and writes x.
Tensor conv_transpose2d_op(Tensor y, Tensor weight, OptionalTensor bias, Sizes shape, Sizes stride,
                           Sizes padding, Sizes dilation, int64_t groups) {
  const Operands operands(y, "x");
  check(weight.defined(), "weight must be a tensor, but is None");
  auto [layer, y_shape] = describe(shape, weight.sizes(), stride, padding, dilation, groups);
  layer.tensors.y = operands.features(y, "x", y_shape);
  layer.tensors.weight = operands.features(weight, "weight", weight.sizes());
  layer.tensors.bias = operands.per_channel(bias, "bias", shape[3]);
  Tensor x;
  std::tie(x, layer.tensors.x) = operands.new_features(shape);
  transposed(layer);
  return x;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, bool> conv2d_backward_op(
    Tensor grad_output, OptionalTensor x, OptionalTensor weight, OptionalTensor scale,
    OptionalTensor y, Sizes x_shape, Sizes weight_shape, Sizes stride, Sizes padding,
    Sizes dilation, int64_t groups, bool needs_x, bool needs_weight, bool needs_bias,
    bool needs_scale, bool needs_residual) {
  const Operands operands(grad_output, "grad_output");
  auto [layer, shape] = describe(x_shape, weight_shape, stride, padding, dilation, groups);
  check(x || !(needs_weight || needs_scale), "the gradients of weight and scale need x");
  check(weight || !(needs_x || needs_scale), "the gradients of x and scale need weight");
  layer.relu = y.has_value();
  layer.tensors = {operands.features(x, "x", x_shape),
                   operands.features(weight, "weight", weight_shape),
                   {},
                   operands.per_channel(scale, "scale", shape[3]),
                   {},
                   operands.features(y, "y", shape)};

  Tensors grads;
  grads.y = operands.features(grad_output, "grad_output", shape);
  Tensor dx, dw, db, ds, dr;
  std::tie(dx, grads.x) = operands.new_features(x_shape, needs_x);
  std::tie(dw, grads.weight) = operands.new_features(weight_shape, needs_weight);
  std::tie(db, grads.bias) = operands.new_per_channel(shape[3], needs_bias);
  std::tie(ds, grads.scale) = operands.new_per_channel(shape[3], needs_scale);
  std::tie(dr, grads.residual) = operands.new_features(shape, needs_residual);
  return {dx, dw, db, ds, dr, leaves_range(layer.tensors.scale, [&] { backward(layer, grads); })};
}

// A batch norm, as the prologue of the layer that reads its result.
class NormPrologue {
 public:
  NormPrologue(const Tensor& x, const Norm& norm) : coefficients_(3 * norm.x.size[3]) {
    check(norm.x.dtype == DType::kFloat32 && x.is_contiguous() && norm.grouping.sets == 1,
          "a prologue takes a contiguous float32 x, with one set of statistics");
    const int64_t channels = norm.x.size[3];
    float *const centre = coefficients_.data(), *const scale = centre + channels;
    float* const shift = scale + channels;
    for (int64_t k = 0; k < channels; ++k) {
      const auto statistics = norm.statistics<float>(0, k / norm.grouping.channels, nullptr);
      const auto own = norm.coefficients<float>(statistics, k);
      std::tie(centre[k], scale[k], shift[k]) = std::tie(own.centre, own.scale, own.shift);
    }
    prologue_ = {norm.x.at<float>(),        channels, centre, scale, shift, norm.activation,
                 float(norm.negative_slope)};
  }

  const conv::Prologue* get() const { return &prologue_; }

 private:
  std::vector<float> coefficients_;
  conv::Prologue prologue_;
};

Tensor norm_conv2d_op(Tensor x, OptionalTensor norm_weight, OptionalTensor norm_bias, Tensor mean,
                      Tensor variance, Tensor weight, OptionalTensor bias, double eps,
                      Text activation, double negative_slope, Sizes stride, Sizes padding,
                      Sizes dilation, int64_t groups) {
  const Operands operands(x, "x");
  check(weight.defined(), "weight must be a tensor, but is None");
  auto [layer, shape] = describe(x.sizes(), weight.sizes(), stride, padding, dilation, groups);
  const NormPrologue prologue(x, describe_norm(x, norm_weight, norm_bias, {}, mean, variance, eps,
                                               activation, negative_slope));
  layer.prologue = prologue.get();
  layer.tensors.x = operands.first();
  layer.tensors.weight = operands.features(weight, "weight", weight.sizes());
  layer.tensors.bias = operands.per_channel(bias, "bias", shape[3]);
  layer.tensors.residual = operands.features({}, "residual", shape);
  Tensor y;
  std::tie(y, layer.tensors.y) = operands.new_features(shape);
  forward(layer);
  return y;
}

// Returns the gradients of the norm's result, the weight and the bias.
std::tuple<Tensor, Tensor, Tensor> norm_conv2d_backward_op(
    Tensor grad_output, Tensor x, OptionalTensor norm_weight, OptionalTensor norm_bias, Tensor mean,
    Tensor variance, Tensor weight, double eps, Text activation, double negative_slope,
    Sizes stride, Sizes padding, Sizes dilation, int64_t groups, bool needs_x, bool needs_weight,
    bool needs_bias) {
  const Operands operands(x, "x");
  check(weight.defined() && grad_output.defined(), "weight and grad_output must be tensors");
  auto [layer, shape] = describe(x.sizes(), weight.sizes(), stride, padding, dilation, groups);
  const NormPrologue prologue(x, describe_norm(x, norm_weight, norm_bias, {}, mean, variance, eps,
                                               activation, negative_slope));
  layer.prologue = prologue.get();
  layer.tensors.x = operands.first();
  layer.tensors.weight = operands.features(weight, "weight", weight.sizes());
  layer.tensors.y = operands.features({}, "y", shape);

  Tensors grads{};
  grads.y = operands.features(grad_output, "grad_output", shape);
  grads.residual = layer.tensors.y;
  Tensor dx, dw, db;
  std::tie(dx, grads.x) = operands.new_features(x.sizes(), needs_x);
  std::tie(dw, grads.weight) = operands.new_features(weight.sizes(), needs_weight);
  std::tie(db, grads.bias) = operands.new_per_channel(shape[3], needs_bias);
  backward(layer, grads);
  return {dx, dw, db};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(nhwc_conv, CPU, library) {
  library.impl("_algorithm", TORCH_BOX(&conv::algorithm_op));
  library.impl("_native_conv2d", TORCH_BOX(&conv2d_op));
  library.impl("_native_conv_transpose2d", TORCH_BOX(&conv_transpose2d_op));
  library.impl("_native_conv2d_backward", TORCH_BOX(&conv2d_backward_op));
  library.impl("_native_norm_conv2d", TORCH_BOX(&norm_conv2d_op));
  library.impl("_native_norm_conv2d_backward", TORCH_BOX(&norm_conv2d_backward_op));
}

}  // namespace gradops::nhwc_conv
