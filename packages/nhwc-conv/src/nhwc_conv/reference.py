"""The definitions, in plain torch: unchecked, and slow. Tests compare against them."""

from typing import Any

from torch import Tensor

from gradops_utils.conv import reference
from gradops_utils.conv.geometry import Ints, Padding

from ._activations import activate
from ._shapes import as_nhwc, for_torch

__all__ = ["batch_norm", "conv2d", "conv_transpose2d", "group_norm"]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    y = as_nhwc(reference.conv(*for_torch(x, weight), None, stride, padding, dilation, groups))
    return _finish(y, scale, bias, residual, activation, negative_slope)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    operands = *for_torch(x, weight), bias, stride, padding, output_padding, groups, dilation
    return as_nhwc(reference.conv_transpose(*operands))


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    mean: Any = running_mean
    variance: Any = running_var
    if training:
        running, count = (mean, variance), x.shape[0] * x.shape[1] * x.shape[2]
        mean, variance = _moments(x, (0, 1, 2))
        if count and any(each is not None for each in running):
            for old, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
                old.copy_((1 - momentum) * old.to(x.dtype) + momentum * new.detach().flatten())
    y = (x - mean.to(x.dtype)) / (variance.to(x.dtype) + eps).sqrt()
    return _finish(y, weight, bias, residual, activation, negative_slope)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    groups = x.unflatten(3, (num_groups, x.shape[3] // num_groups))
    mean, variance = _moments(groups, (1, 2, 4))
    y = ((groups - mean) / (variance + eps).sqrt()).flatten(3)
    return _finish(y, weight, bias, residual, activation, negative_slope)


def _moments(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    mean = x.mean(dims, keepdim=True)
    return mean, (x - mean).square().mean(dims, keepdim=True)


def _finish(
    y: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    negative_slope: float,
) -> Tensor:
    y = y if scale is None else scale * y
    y = y if bias is None else y + bias
    return activate(y if residual is None else y + residual, activation, negative_slope)
