"""Checks each norm's arguments, and plans its call of the op."""

from typing import Any

from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import (
    accumulator_dtype,
    check_alike,
    check_same_device,
    check_tensor,
    ints,
)
from gradops_utils.plans import cached, casts

from .._activations import Epilogue, check_activation
from .._shapes import check_channels, check_shape
from .._tracing import ON_TORCH, needs_torchs_ops
from .formulas import Setup

TOO_FEW_VALUES = "Expected more than 1 value per channel when training"
"""Torch's words, which people search for."""


@cached
def batch_norm(tensors: Tensors, training: bool, eps: float, epilogue: Epilogue) -> Plan:
    """`tensors` are x, the weight, the bias, the residual and the running statistics."""
    check_activation(*epilogue)
    if needs_torchs_ops(*tensors):
        return ON_TORCH
    x = tensors[0]
    _check_batch_norm(tensors, training)
    if training and x.shape[0] * x.shape[1] * x.shape[2] == 1:
        raise _too_few_values(x)
    return _plan(tensors, "batch" if training else "given", x.shape[3], eps, epilogue)


@cached
def synchronised(tensors: Tensors, eps: float, epilogue: Epilogue) -> Plan:
    """As `batch_norm` in training, but one value is enough, since other processes have more."""
    check_activation(*epilogue)
    _check_batch_norm(tensors, True)
    return _plan(tensors, "batch", tensors[0].shape[3], eps, epilogue)


@cached
def group_norm(tensors: Tensors, groups: int, eps: float, epilogue: Epilogue) -> Plan:
    check_activation(*epilogue)
    if needs_torchs_ops(*tensors):
        return ON_TORCH
    x = tensors[0]
    _check_operands(tensors)
    (groups,) = ints((groups,), "num_groups", 1, 1, None, "another kind of integer")
    if x.shape[3] % groups:
        raise ValueError(f"num_groups must divide x's {x.shape[3]} channels, but is {groups}")
    if x.numel() == groups and x.shape[0] == 1:
        raise _too_few_values(x)
    return _plan(tensors, "sample", groups, eps, epilogue)


@cached
def activation(tensors: Tensors, epilogue: Epilogue) -> Plan:
    """For a convolution's result, whose planner has checked the activation."""
    return _plan(tensors, "none", tensors[0].shape[3], 0.0, epilogue)


def _plan(tensors: Tensors, statistics: str, groups: int, eps: Any, epilogue: Epilogue) -> Plan:
    if not isinstance(eps, (int, float)):
        raise TypeError(f"eps must be a number, but is {eps!r}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    x, (name, negative_slope) = tensors[0], epilogue
    slope = float(negative_slope) if name == "leaky_relu" else 0.0
    setup = Setup(statistics, groups, float(eps), name or "none", slope)
    wide = accumulator_dtype(x)
    return Plan(setup, casts=casts(tensors[:4], x.dtype, wide, wide, x.dtype))


def _check_batch_norm(tensors: Tensors, training: bool) -> None:
    x, *_, mean, variance = tensors
    _check_operands(tensors)
    for name, tensor in ("running_mean", mean), ("running_var", variance):
        if tensor is None and not (training and mean is None and variance is None):
            raise ValueError(f"{name} must be a tensor, unless both are None in training")
        _check_per_channel(tensor, name, x)  # Any dtype will do, since they are used in float64.


def _check_operands(tensors: Tensors) -> None:
    x, weight, bias, residual = tensors[:4]
    check_tensor(x, "x", ("N", "H", "W", "C"))
    for name, tensor in ("weight", weight), ("bias", bias):
        _check_per_channel(tensor, name, x)
        # As in torch, it may be float32 beside a 16-bit x.
        if tensor is not None and tensor.dtype != accumulator_dtype(x):
            check_alike(tensor, name, x, "x")
    if residual is not None:
        check_tensor(residual, "residual", ("N", "H", "W", "C"))
        check_shape(residual, "residual", x.shape)
        check_alike(residual, "residual", x, "x")


def _check_per_channel(values: Tensor | None, name: str, x: Tensor) -> None:
    if values is not None:
        check_tensor(values, name, ("C",))
        check_channels(x.shape, values.shape[0], values.shape, name=name)
        check_same_device(values, name, x, "x")


def _too_few_values(x: Tensor) -> ValueError:
    return ValueError(f"{TOO_FEW_VALUES}, but x has shape {tuple(x.shape)}")
