// Checks the arguments that describe a norm.
#pragma once

#include <gradops/torch/activation.h>
#include <gradops/torch/text.h>

#include "norm.h"
#include "operands.h"

namespace gradops::nhwc_conv {

inline Grouping describe_grouping(const View<4>& x, int64_t sets, int64_t groups) {
  const int64_t samples = x.size[0], channels = x.size[3];
  check(sets == 1 || sets == samples, "the statistics must have 1 or ", samples, " rows, but have ",
        sets);
  check(groups == channels || (groups > 0 && channels % groups == 0), channels,
        " channels do not make ", groups, " groups");
  if (x.numel() == 0) return {sets, 0, groups, 0};
  return {sets, samples / sets * x.size[1] * x.size[2], groups, channels / groups};
}

inline std::pair<Tensor, double*> new_doubles(Sizes shape, const Tensor& x) {
  Tensor result = empty(shape, ScalarType::Double, x);
  if (x.numel() == 0) torch::stable::zero_(result);
  return {result, static_cast<double*>(result.mutable_data_ptr())};
}

inline const double* doubles_of(const Tensor& tensor, const char* name, Sizes shape,
                                const Tensor& x) {
  check_same_device(tensor, name, x, "x");
  check_shape(tensor, name, shape);
  check(tensor.scalar_type() == ScalarType::Double && tensor.is_contiguous(), name,
        " must be float64 and contiguous");
  return static_cast<const double*>(data_of(tensor, name));
}

inline Norm describe_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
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

}  // namespace gradops::nhwc_conv
