"""The four kernels in torch's ops and in float64, for devices that have none."""

from typing import Any

import torch
from torch import Tensor

from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.aten import Optional

from .._activations import activate, times_derivative
from .formulas import averaged_dims, grouped, over_groups, statistics_dtype


def moments(x: Tensor, groups: int, per_sample: bool) -> tuple[Tensor, Tensor]:
    wide, dims = grouped(x.to(statistics_dtype(x)), groups), averaged_dims(per_sample)
    shape = x.shape[0] if per_sample else 1, groups
    if x.numel() == 0:
        return wide.new_zeros(shape), wide.new_zeros(shape)
    variance, mean = torch.var_mean(wide, dims, correction=0)
    return mean.reshape(shape).contiguous(), variance.reshape(shape).contiguous()


def normalize(x: Tensor, *rest: Any) -> Tensor:
    *operands, activation, negative_slope = rest
    return _like(x, activate(_forward(x, *operands)[1], activation, negative_slope))


def gradient_sums(grad_output: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    weight, bias, residual, mean, variance, eps, activation, negative_slope, needs_residual = rest
    normalised, z = _forward(x, weight, bias, residual, mean, variance, eps)
    dz = _through_activation(grad_output, z, activation, negative_slope)
    sums = torch.stack([dz.sum((1, 2)), (dz * normalised).sum((1, 2))])
    sums = sums.sum(1, keepdim=True) if mean is None or len(mean) == 1 else sums
    return sums.contiguous(), _like(x, dz) if needs_residual else x.new_empty(0)


def input_gradient(grad_output: Tensor, x: Tensor, *rest: Any) -> Tensor:
    weight, bias, residual, mean, variance, sums, eps, activation, negative_slope = rest
    normalised, z = _forward(x, weight, bias, residual, mean, variance, eps)
    change = _through_activation(grad_output, z, activation, negative_slope)
    change = change if weight is None else change * weight
    if mean is None:
        return _like(x, change)
    groups = mean.shape[1]
    change = grouped(change, groups)
    if sums is not None:
        weighted = grouped((sums if weight is None else sums * weight)[:, :, None], groups)
        averages = weighted.sum((2, 4)) * (mean.numel() / max(x.numel(), 1))
        change = change - over_groups(averages[0])
        change = change - grouped(normalised, groups) * over_groups(averages[1])
    return _like(x, (change * over_groups(variance + eps).rsqrt()).flatten(3))


def _forward(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    residual: Optional,
    mean: Optional,
    variance: Optional,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The normalised x, and the activation's input."""
    normalised = x.to(statistics_dtype(x))
    if mean is not None and variance is not None:
        centred = grouped(normalised, mean.shape[1]) - over_groups(mean)
        normalised = (centred * over_groups(variance + eps).rsqrt()).flatten(3)
    z = normalised if weight is None else normalised * weight
    z = z if bias is None else z + bias
    return normalised, z if residual is None else z + residual


def _through_activation(grad: Tensor, z: Tensor, activation: str, negative_slope: float) -> Tensor:
    """It is rounded as in the kernels, so that the residual's gradient can stand in for it."""
    dz = times_derivative(grad.to(z.dtype), z, activation, negative_slope)
    return dz.to(accumulator_dtype(grad)).to(z.dtype)


def _like(x: Tensor, values: Tensor) -> Tensor:
    return x.new_empty(x.shape).copy_(values)
