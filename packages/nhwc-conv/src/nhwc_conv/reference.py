"""The definitions, in plain torch: unchecked, and slow. Tests compare against them."""

from torch import Tensor

from gradops_utils.conv import reference
from gradops_utils.conv.geometry import Ints, Padding

from ._shapes import as_nhwc, for_torch

__all__ = ["conv2d", "conv_transpose2d"]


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
) -> Tensor:
    y = as_nhwc(reference.conv(*for_torch(x, weight), None, stride, padding, dilation, groups))
    y = y if scale is None else scale * y
    y = y if bias is None else y + bias
    y = y if residual is None else y + residual
    return y.relu() if activation == "relu" else y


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
