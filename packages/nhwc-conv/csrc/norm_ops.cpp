// The norms' four ops, for either device: each checks its arguments, allocates, and calls a kernel.
#include <gradops/torch/device.h>

#include <tuple>

#include "norm_operands.h"

namespace gradops::nhwc_conv {
namespace {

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
