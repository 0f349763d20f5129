// The norms' four ops, for either device: each checks its arguments, allocates, and calls a kernel.
#include <gradops/torch/activation.h>
#include <gradops/torch/device.h>
#include <gradops/torch/text.h>

#include <tuple>

#include "norm.h"
#include "operands.h"

namespace gradops::nhwc_conv {
namespace {

Grouping describe_grouping(const View<4>& x, int64_t sets, int64_t groups) {
  const int64_t samples = x.size[0], channels = x.size[3];
  check(sets == 1 || sets == samples, "the statistics must have 1 or ", samples, " rows, but have ",
        sets);
  check(groups == channels || (groups > 0 && channels % groups == 0), channels,
        " channels do not make ", groups, " groups");
  if (x.numel() == 0) return {sets, 0, groups, 0};
  return {sets, samples / sets * x.size[1] * x.size[2], groups, channels / groups};
}

const double* doubles_of(const Tensor& tensor, const char* name, Sizes shape, const Tensor& x) {
  check_same_device(tensor, name, x, "x");
  check_shape(tensor, name, shape);
  check(tensor.scalar_type() == ScalarType::Double && tensor.is_contiguous(), name,
        " must be float64 and contiguous");
  return static_cast<const double*>(data_of(tensor, name));
}

std::pair<Tensor, double*> new_doubles(Sizes shape, const Tensor& x) {
  Tensor result = empty(shape, ScalarType::Double, x);
  if (x.numel() == 0) torch::stable::zero_(result);
  return {result, static_cast<double*>(result.mutable_data_ptr())};
}

Norm describe_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                   const OptionalTensor& residual, const OptionalTensor& mean,
                   const OptionalTensor& variance, double eps, const Text& activation,
                   double negative_slope) {
  const Operands operands(x, "x");
  Norm norm{};
  norm.x = operands.first();
  norm.residual = operands.features(residual, "residual", x.sizes());
  norm.weight = operands.per_channel(weight, "weight", x.size(3));
  norm.bias = operands.per_channel(bias, "bias", x.size(3));
  norm.eps = eps;
  norm.activation = parse_activation(activation);
  norm.negative_slope = negative_slope;
  check(mean.has_value() == variance.has_value(), "mean and variance must be given together");
  if (!mean) {
    norm.grouping = describe_grouping(norm.x, 1, 1);
    return norm;
  }
  check(mean->dim() == 2, "mean must have shape (sets, groups), but has shape ", mean->sizes());
  norm.grouping = describe_grouping(norm.x, mean->size(0), mean->size(1));
  norm.mean = doubles_of(*mean, "mean", mean->sizes(), x);
  norm.variance = doubles_of(*variance, "variance", mean->sizes(), x);
  return norm;
}

std::tuple<Tensor, Tensor> moments_op(Tensor x, int64_t groups, bool per_sample) {
  Tensor mean, variance, workspace;
  MomentsParams p{};
  p.x = view_of<4>(x, "x");
  p.grouping = describe_grouping(p.x, per_sample ? x.size(0) : 1, groups);
  p.workspace = workspace_in(workspace, x);
  std::tie(mean, p.mean) = new_doubles({p.grouping.sets, groups}, x);
  std::tie(variance, p.variance) = new_doubles({p.grouping.sets, groups}, x);
  if (p.x.numel() == 0) return {mean, variance};
  join_rows({&p.x});
  run(moments, p, x);
  return {mean, variance};
}

Tensor normalize_op(Tensor x, OptionalTensor weight, OptionalTensor bias, OptionalTensor residual,
                    OptionalTensor mean, OptionalTensor variance, double eps, Text activation,
                    double negative_slope) {
  Tensor y, workspace;
  NormalizeParams p{};
  p.norm =
      describe_norm(x, weight, bias, residual, mean, variance, eps, activation, negative_slope);
  p.workspace = workspace_in(workspace, x);
  std::tie(y, p.y) = Operands(x, "x").new_features(x.sizes());
  if (p.y.numel() == 0) return y;
  join_rows({&p.norm.x, &p.norm.residual, &p.y});
  run(normalize, p, x);
  return y;
}

std::tuple<Tensor, Tensor> gradient_sums_op(Tensor grad_output, Tensor x, OptionalTensor weight,
                                            OptionalTensor bias, OptionalTensor residual,
                                            OptionalTensor mean, OptionalTensor variance,
                                            double eps, Text activation, double negative_slope,
                                            bool needs_residual) {
  const Operands operands(x, "x");
  Tensor sums, grad_residual, workspace;
  GradientSumsParams p{};
  p.norm =
      describe_norm(x, weight, bias, residual, mean, variance, eps, activation, negative_slope);
  p.grad_output = operands.features(grad_output, "grad_output", x.sizes());
  p.workspace = workspace_in(workspace, x);
  std::tie(sums, p.sums) = new_doubles({2, p.norm.grouping.sets, x.size(3)}, x);
  std::tie(grad_residual, p.grad_residual) = operands.new_features(x.sizes(), needs_residual);
  if (p.norm.x.numel() == 0) return {sums, grad_residual};
  join_rows({&p.norm.x, &p.norm.residual, &p.grad_output, &p.grad_residual});
  run(gradient_sums, p, x);
  return {sums, grad_residual};
}

Tensor input_gradient_op(Tensor grad_output, Tensor x, OptionalTensor weight, OptionalTensor bias,
                         OptionalTensor residual, OptionalTensor mean, OptionalTensor variance,
                         OptionalTensor sums, double eps, Text activation, double negative_slope) {
  const Operands operands(x, "x");
  Tensor grad_x, workspace;
  InputGradientParams p{};
  p.norm =
      describe_norm(x, weight, bias, residual, mean, variance, eps, activation, negative_slope);
  p.grad_output = operands.features(grad_output, "grad_output", x.sizes());
  p.workspace = workspace_in(workspace, x);
  if (sums) p.sums = doubles_of(*sums, "sums", {2, p.norm.grouping.sets, x.size(3)}, x);
  std::tie(grad_x, p.grad_x) = operands.new_features(x.sizes());
  if (p.grad_x.numel() == 0) return grad_x;
  join_rows({&p.norm.x, &p.norm.residual, &p.grad_output, &p.grad_x});
  run(input_gradient, p, x);
  return grad_x;
}

}  // namespace

GRADOPS_LIBRARY_IMPL(nhwc_conv, library) {
  library.impl("_native_moments", TORCH_BOX(&moments_op));
  library.impl("_native_normalize", TORCH_BOX(&normalize_op));
  library.impl("_native_gradient_sums", TORCH_BOX(&gradient_sums_op));
  library.impl("_native_input_gradient", TORCH_BOX(&input_gradient_op));
}

}  // namespace gradops::nhwc_conv
