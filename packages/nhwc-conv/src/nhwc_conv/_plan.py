"""Checks each function's arguments, and plans its call of an op."""

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import (
    accumulator_dtype,
    autocast_dtype,
    check_alike,
    check_same_device,
    check_tensor,
)
from gradops_utils.conv.engines import check_engine
from gradops_utils.conv.geometry import Ints, Padding, make_geometry, transposed_size
from gradops_utils.plans import cached, casts

from ._activations import Epilogue, check_activation
from ._kernels import Setup
from ._shapes import channels_second, check_channels, check_shape, check_weight, y_shape
from ._tracing import ON_TORCH, needs_torchs_ops

Steps = tuple[Ints, Padding, Ints, int]
"""A function's stride, padding, dilation and groups, not yet checked."""


@cached
def conv2d(
    tensors: Tensors, steps: Steps, epilogue: Epilogue, engine: str, pad_channels: bool
) -> Plan:
    x, weight, bias, scale, residual = tensors
    check_activation(*epilogue)
    if needs_torchs_ops(*tensors):
        return ON_TORCH
    dtype = _check_operands(x, weight, ("K", "R", "S", "C / groups"), engine)
    geometry = make_geometry(channels_second(weight.shape), *steps)
    shape = y_shape(x.shape, weight.shape, geometry)
    _check_per_channel(bias, "bias", shape[3], x)
    _check_per_channel(scale, "scale", shape[3], x)
    if residual is not None:
        check_tensor(residual, "residual", ("N", "Ho", "Wo", "K"))
        check_shape(residual, "residual", shape)
        check_alike(residual, "residual", x, "x")
    setup, wide = Setup.of(geometry, engine, pad_channels), accumulator_dtype(x)
    return Plan(epilogue[0] == "relu", setup, casts=casts(tensors, dtype, dtype, wide, wide, dtype))


@cached
def conv_transpose2d(
    tensors: Tensors, steps: Steps, output_padding: Ints, engine: str, pad_channels: bool
) -> Plan:
    x, weight, bias = tensors
    if needs_torchs_ops(*tensors):
        return ON_TORCH
    dtype = _check_operands(x, weight, ("Cin", "R", "S", "Cout / groups"), engine)
    sizes = channels_second(x.shape), channels_second(weight.shape)
    geometry = make_geometry(sizes[1], *steps, transposed=True)
    check_weight(weight.shape, geometry.groups)
    check_channels(x.shape, weight.shape[0], weight.shape)
    size, geometry = transposed_size(*sizes, geometry, output_padding)
    shape = x.shape[0], *size, weight.shape[3] * geometry.groups
    _check_per_channel(bias, "bias", shape[3], x)
    setup = Setup.of(geometry, engine, pad_channels)
    return Plan(shape, setup, casts=casts(tensors, dtype, dtype, accumulator_dtype(x)))


def _check_operands(
    x: Tensor, weight: Tensor, weight_dims: tuple[str, ...], engine: str
) -> torch.dtype:
    """Checks x and the weight, and returns their dtype after autocast."""
    check_engine(engine)
    check_tensor(x, "x", ("N", "H", "W", "C"))
    check_tensor(weight, "weight", weight_dims)
    check_alike(weight, "weight", x, "x")
    return autocast_dtype(x)


def _check_per_channel(values: Tensor | None, name: str, channels: int, x: Tensor) -> None:
    """Checks a bias or a scale. It may stay wide: autocast would blur a folded norm."""
    if values is not None:
        check_tensor(values, name, ("K",))
        check_shape(values, name, (channels,))
        check_same_device(values, name, x, "x")
        if values.dtype != accumulator_dtype(x):
            check_alike(values, name, x, "x")
