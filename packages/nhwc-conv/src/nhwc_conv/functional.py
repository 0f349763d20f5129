"""Convolutions of (N, H, W, C) tensors. They take any strides, and their results are contiguous."""

from typing import Any, Literal

from torch import Tensor

from gradops_utils.arguments import check_tensor
from gradops_utils.conv.engines import Engine
from gradops_utils.conv.geometry import Ints, Padding, make_geometry
from gradops_utils.conv.padding import pad

from . import _ops, _plan, _tracing
from ._shapes import as_nchw, as_nhwc, y_shape

__all__ = ["conv2d", "conv_transpose2d"]

Activation = Literal["relu"] | None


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
    activation: Activation = None,
    engine: Engine = "auto",
    pad_channels: bool = True,
) -> Tensor:
    """activation(scale * convolution(x, weight) + bias + residual), as one op.

    Args:
        x: (N, H, W, C).
        weight: (K, R, S, C / groups).
        bias: (K,). Like `scale`, it may be float32 beside 16-bit tensors.
        scale: (K,).
        residual: (N, Ho, Wo, K), like the result.
        activation: None or "relu".
        pad_channels: whether to pad each group's channels for tensor cores, on CUDA.
    """
    tensors, steps = (x, weight, bias, scale, residual), (stride, padding, dilation, groups)
    plan = _plan.conv2d(tensors, steps, activation, engine, pad_channels)
    if plan is _tracing.ON_TORCH:
        return _tracing.conv2d(tensors, steps, activation)
    return _ops.conv2d.run(plan, *tensors)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
    pad_channels: bool = True,
) -> Tensor:
    """Takes x (N, H, W, Cin) and a weight (Cin, R, S, Cout / groups). The rest is as in conv2d."""
    steps = stride, padding, dilation, groups
    plan = _plan.conv_transpose2d((x, weight, bias), steps, output_padding, engine, pad_channels)
    if plan is _tracing.ON_TORCH:
        options = stride, padding, output_padding, groups, dilation
        return _tracing.conv_transpose2d(x, weight, bias, *options)
    return _ops.conv_transpose2d.run(plan, x, weight, bias)


def layer_conv2d(
    layer: Any, padding: Padding, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    """`conv2d` with a module's geometry. Padding other than zeros is done first, on a copy."""
    steps = layer.stride, padding, layer.dilation, layer.groups
    if layer.padding_mode != "zeros":
        sizes = layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
        geometry = make_geometry(sizes, *steps, layer.padding_mode)
        if _tracing.needs_torchs_ops(x):
            padded = _tracing.pad(as_nchw(x), geometry)
        else:
            check_tensor(x, "x", ("N", "H", "W", "C"))
            y_shape(x.shape, weight.shape, geometry)  # This checks that the padding fits.
            padded = pad(as_nchw(x), geometry)
        x, steps = as_nhwc(padded), (layer.stride, 0, *steps[2:])
    return conv2d(x, weight, bias, *steps, **options)
