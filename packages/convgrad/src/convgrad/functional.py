"""Drop-ins for the convolutions of `torch.nn.functional`.

They take the same arguments, and `engine`. The ordinary ones also take `padding_mode`, which is
"zeros", "reflect", "replicate" or "circular", as in `torch.nn.Conv2d`.
"""

from typing import Any

from torch import Tensor

from gradops_utils.arguments import KERNEL_DTYPES, alike, autocast, check_dense, remembered
from gradops_utils.conv.engines import Engine, check_engine
from gradops_utils.conv.geometry import (
    Geometry,
    Ints,
    Padding,
    PaddingMode,
    Shape,
    make_geometry,
    output_shape,
    transposed_size,
)
from gradops_utils.conv.tensors import SHAPES, check_bias, gives_channels_last

from . import _ops, reference

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Of an input (N, C, L), with or without N, and a weight (K, C / groups, k)."""
    return conv(1, input, weight, bias, stride, padding, dilation, groups, padding_mode, engine)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Of an input (N, C, H, W), with or without N, and a weight (K, C / groups, kh, kw)."""
    return conv(2, input, weight, bias, stride, padding, dilation, groups, padding_mode, engine)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Of an input (N, C, D, H, W), with or without N, and a weight (K, C / groups, kd, kh, kw)."""
    return conv(3, input, weight, bias, stride, padding, dilation, groups, padding_mode, engine)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
) -> Tensor:
    """Of an input (N, C, L), with or without N, and a weight (C, K / groups, k)."""
    geometry = stride, padding, output_padding, groups, dilation
    return conv_transpose(1, input, weight, bias, *geometry, engine)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
) -> Tensor:
    """Of an input (N, C, H, W), with or without N, and a weight (C, K / groups, kh, kw)."""
    geometry = stride, padding, output_padding, groups, dilation
    return conv_transpose(2, input, weight, bias, *geometry, engine)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
) -> Tensor:
    """Of an input (N, C, D, H, W), with or without N, and a weight (C, K / groups, kd, kh, kw)."""
    geometry = stride, padding, output_padding, groups, dilation
    return conv_transpose(3, input, weight, bias, *geometry, engine)


def conv(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    padding_mode: str,
    engine: str,
) -> Tensor:
    batch, weight, bias = _operands(dims, input, weight, bias, engine)
    geometry = _geometry(batch.shape, weight.shape, stride, padding, dilation, groups, padding_mode)
    check_bias(bias, weight.shape[0])
    if batch.dtype in KERNEL_DTYPES:
        layout = gives_channels_last(batch, weight)
        output = _ops.convolution(batch, weight, bias, *geometry, engine, layout)
    else:
        output = reference.conv(
            batch, weight, bias, stride, padding, dilation, groups, padding_mode=padding_mode
        )
    return output if input.dim() == batch.dim() else output.squeeze(0)


def conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    engine: str,
) -> Tensor:
    batch, weight, bias = _operands(dims, input, weight, bias, engine)
    geometry = make_geometry(weight.shape, stride, padding, dilation, groups, transposed=True)
    size, geometry = transposed_size(batch.shape, weight.shape, geometry, output_padding)
    check_bias(bias, weight.shape[1] * geometry.groups)

    if batch.dtype in KERNEL_DTYPES:
        layout = gives_channels_last(batch, weight)
        output = _ops.grad_input(batch, weight, bias, size, *geometry, engine, layout)
    else:
        output = reference.conv_transpose(
            batch, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return output if input.dim() == batch.dim() else output.squeeze(0)


@remembered
def _geometry(input_size: Shape, weight_size: Shape, *options: Any) -> Geometry:
    geometry = make_geometry(weight_size, *options)
    output_shape(input_size, weight_size, geometry)
    return geometry


def _operands(
    dims: int, input: Tensor, weight: Tensor, bias: Tensor | None, engine: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """After autocast, and with a batch dimension."""
    check_engine(engine)
    check_dense(input, "input")
    check_dense(weight, "weight")
    if input.dim() not in (dims + 1, dims + 2):
        raise ValueError(
            f"input must have shape {SHAPES[dims + 2]}, with or without N, "
            f"but has shape {tuple(input.shape)}"
        )
    if weight.dim() != dims + 2:
        raise ValueError(
            f"weight must have {dims + 2} dimensions, but has shape {tuple(weight.shape)}"
        )
    if engine == "native" and input.dtype not in KERNEL_DTYPES:
        raise TypeError(f"input must be floating-point for engine='native', but is {input.dtype}")
    input = autocast(input if input.dim() == dims + 2 else input.unsqueeze(0))
    weight = alike(weight, "weight", input, "input")
    if bias is not None:
        check_dense(bias, "bias")
        bias = alike(bias, "bias", input, "input")
    return input, weight, bias
