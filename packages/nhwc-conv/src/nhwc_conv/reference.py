"""The definitions, in plain torch: unchecked, and slow. Tests compare against them."""

import torch.nn.functional as F
from torch import Tensor

from gradops_utils.conv import reference
from gradops_utils.conv.geometry import Ints, Padding

from ._activations import activate
from ._shapes import as_nchw, as_nhwc, for_torch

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
    y = y if scale is None else scale * y
    y = y if bias is None else y + bias
    return activate(y if residual is None else y + residual, activation, negative_slope)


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
    state = running_mean, running_var, weight, bias
    y = as_nhwc(F.batch_norm(as_nchw(x).contiguous(), *state, training, momentum, eps))
    return activate(y if residual is None else y + residual, activation, negative_slope)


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
    y = as_nhwc(F.group_norm(as_nchw(x).contiguous(), num_groups, weight, bias, eps))
    return activate(y if residual is None else y + residual, activation, negative_slope)
