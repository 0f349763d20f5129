"""Convolutions of (N, H, W, C) tensors. They take any strides, and their results are contiguous."""

from typing import Any, Literal

from torch import Tensor

from gradops_utils.arguments import (
    accumulator_dtype,
    alike,
    autocast,
    check_same_device,
    check_tensor,
    remembered,
)
from gradops_utils.conv.engines import Engine, check_engine
from gradops_utils.conv.geometry import (
    Geometry,
    Ints,
    Padding,
    Shape,
    make_geometry,
    transposed_size,
)
from gradops_utils.conv.padding import pad

from . import _ops
from ._layer import (
    as_nchw,
    as_nhwc,
    channels_second,
    check_channels,
    check_shape,
    check_weight,
    y_shape,
)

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
    check_activation(activation)
    x, weight = _operands(x, weight, ("K", "R", "S", "C / groups"), engine)
    geometry, shape = _geometry(x.shape, weight.shape, stride, padding, dilation, groups)
    bias, scale = _per_channel(bias, "bias", shape, x), _per_channel(scale, "scale", shape, x)
    if residual is not None:
        check_tensor(residual, "residual", ("N", "Ho", "Wo", "K"))
        check_shape(residual, "residual", shape)
        residual = alike(residual, "residual", x, "x")
    options = activation == "relu", *geometry[:4], engine, pad_channels
    return _ops.conv2d(x, weight, bias, scale, residual, *options)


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
    """Of x (N, H, W, Cin) and a weight (Cin, R, S, Cout / groups). The rest is as in `conv2d`."""
    x, weight = _operands(x, weight, ("Cin", "R", "S", "Cout / groups"), engine)
    sizes = channels_second(x.shape), channels_second(weight.shape)
    geometry = make_geometry(sizes[1], stride, padding, dilation, groups, transposed=True)
    check_weight(weight.shape, geometry.groups)
    check_channels(x.shape, weight.shape[0], weight.shape)
    size, geometry = transposed_size(*sizes, geometry, output_padding)
    shape = x.shape[0], *size, weight.shape[3] * geometry.groups
    bias = _per_channel(bias, "bias", shape, x)
    return _ops.conv_transpose2d(x, weight, bias, shape, *geometry[:4], engine, pad_channels)


def layer_conv2d(
    layer: Any, padding: Padding, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    """`conv2d` with a module's geometry. Padding other than zeros is done first, on a copy."""
    steps = layer.stride, padding, layer.dilation, layer.groups
    if layer.padding_mode != "zeros":
        check_tensor(x, "x", ("N", "H", "W", "C"))
        geometry, _ = _geometry(x.shape, weight.shape, *steps, layer.padding_mode)
        x, steps = as_nhwc(pad(as_nchw(x), geometry)), (layer.stride, 0, *steps[2:])
    return conv2d(x, weight, bias, *steps, **options)


def check_activation(activation: Any) -> None:
    if activation is not None and activation != "relu":
        raise ValueError(f"activation must be None or 'relu', but is {activation!r}")


@remembered
def _geometry(x: Shape, weight: Shape, *options: Any) -> tuple[Geometry, tuple[int, ...]]:
    """With the output's shape."""
    geometry = make_geometry(channels_second(weight), *options)
    return geometry, y_shape(x, weight, geometry)


def _operands(
    x: Tensor, weight: Tensor, weight_dims: tuple[str, ...], engine: str
) -> tuple[Tensor, Tensor]:
    """After autocast."""
    check_engine(engine)
    check_tensor(x, "x", ("N", "H", "W", "C"))
    check_tensor(weight, "weight", weight_dims)
    x = autocast(x)
    return x, alike(weight, "weight", x, "x")


def _per_channel(
    values: Tensor | None, name: str, shape: tuple[int, ...], x: Tensor
) -> Tensor | None:
    """In the accumulator's dtype: autocast would only lose a folded norm's precision."""
    if values is None:
        return None
    check_tensor(values, name, ("K",))
    check_shape(values, name, shape[3:])
    check_same_device(values, name, x, "x")
    wide = accumulator_dtype(x)
    return values if values.dtype == wide else alike(values, name, x, "x").to(wide)
