"""Checks each function's arguments, and plans its call of an op."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, fx

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import is_plain_eager, tracers
from gradops_utils.arguments import (
    KERNEL_DTYPES,
    autocast_dtype,
    check_alike,
    check_dense,
    check_tensor,
    is_channels_last,
)
from gradops_utils.conv.engines import check_engine
from gradops_utils.conv.geometry import (
    Geometry,
    Ints,
    Padding,
    Shape,
    least_transposed_size,
    make_geometry,
    most_output_padding,
    output_shape,
    transposed_size,
    with_output_padding,
)
from gradops_utils.conv.tensors import SHAPES, check_bias, gives_channels_last
from gradops_utils.plans import cached, casts
from gradops_utils.routes import stamp_graph

from . import _handover
from ._handover import LayerPlan

Steps = tuple[Ints, Padding, Ints, int, str]
"""A function's stride, padding, dilation, groups and padding_mode, not yet checked."""

Gradient = Literal["input", "weight", "per_sample", "norm"]

FOR_TOOLS = LayerPlan()
"""The plan of a call under a tool that knows only torch's ops. It is never cached."""


@cached
def convolution(tensors: Tensors, dims: int, steps: Steps, engine: str) -> LayerPlan:
    check_engine(engine)
    if needs_torchs_function(tensors):
        return FOR_TOOLS
    batch, weight = _check_layer(tensors, dims, engine)
    geometry = make_geometry(weight.shape, *steps)
    check_bias(tensors[2], output_shape(batch.shape, weight.shape, geometry)[1])
    layout = gives_channels_last(batch, weight)
    plan = LayerPlan(geometry, engine, layout, casts=_autocasts(tensors))
    if engine == "auto":
        plan.handover = _handover.plan(tensors, batch.shape, geometry, layout, False)
    return plan


@cached
def transposed(
    tensors: Tensors, dims: int, steps: Steps, output_padding: Ints, engine: str
) -> LayerPlan:
    check_engine(engine)
    if needs_torchs_function(tensors):
        return FOR_TOOLS
    batch, weight = _check_layer(tensors, dims, engine)
    geometry = make_geometry(weight.shape, *steps, transposed=True)
    size, geometry = transposed_size(batch.shape, weight.shape, geometry, output_padding)
    shape = batch.shape[0], weight.shape[1] * geometry.groups, *size
    check_bias(tensors[2], shape[1])
    layout = gives_channels_last(batch, weight)
    plan = LayerPlan(size, geometry, engine, layout, casts=_autocasts(tensors))
    if engine == "auto":
        plan.handover = _handover.plan(tensors, shape, geometry, layout, True)
    return plan


@cached
def gradient(
    tensors: Tensors,
    which: Gradient,
    size: Shape | None,
    steps: Steps,
    is_transposed: bool,
    engine: str,
) -> Plan:
    """Plans a gradient from (grad_output, input, weight). `size` is the missing one's shape."""
    check_engine(engine)
    if _needs_standard_ops(tensors):
        return FOR_TOOLS
    stamp_graph()
    grad_output, input, weight = tensors
    input_size, weight_size, geometry = check_gradient(tensors, which, size, steps, is_transposed)

    if which == "input":
        layout = is_channels_last(grad_output if input is None else input)
        size_if_needed = () if is_transposed else (input_size[2:],)
        changes = _autocasts((grad_output, weight))
        return Plan(*size_if_needed, geometry, engine, layout, casts=changes)
    changes = _autocasts((input, grad_output) if is_transposed else (grad_output, input))
    if which == "norm":
        return Plan(weight_size[2:], geometry, engine, casts=changes)
    layout = which == "weight" and is_channels_last(input if weight is None else weight)
    sets = 1 if which == "weight" else input_size[0]
    return Plan(weight_size[2:], sets, geometry, engine, layout, casts=changes)


@cached
def bias_gradient(tensors: Tensors, engine: str) -> Plan:
    check_engine(engine)
    if _needs_standard_ops(tensors):
        return FOR_TOOLS
    check_gradient_tensors(tensors[0])
    return Plan(1, engine, casts=_autocasts(tensors))


def check_gradient(
    tensors: Tensors, which: Gradient, size: Shape | None, steps: Steps, is_transposed: bool
) -> tuple[Shape, Shape, Geometry]:
    """Returns the shapes of the input and the weight, and the geometry."""
    grad_output, input, weight = tensors
    named = {"input": input, "weight": weight}
    own = "input" if which == "input" else "weight"
    if named[own] is None:
        del named[own]
    check_gradient_tensors(grad_output, **named)
    input_size = _as_shape(size, "input_size") if input is None else input.shape
    weight_size = _as_shape(size, "weight_size") if weight is None else weight.shape
    geometry = _geometry(grad_output.shape, input_size, weight_size, steps, bool(is_transposed))
    return input_size, weight_size, geometry


def needs_torchs_function(tensors: Tensors) -> bool:
    """Whether a drop-in must be its namesake, for a tool or a tensor that knows only that."""
    return not is_plain_eager(tensors) and (
        tracers.is_exporting()
        or tracers.is_jit_tracing()
        or tracers.has_function_mode()
        or tracers.has_stand_in(tensors)
        or any(isinstance(each, Tensor) and each.is_mkldnn for each in tensors)
    )


def _needs_standard_ops(tensors: Tensors) -> bool:
    """Whether a tracer cannot record a gradient's op. `torch.export` can."""
    return not is_plain_eager(tensors) and (
        any(isinstance(each, fx.Proxy) for each in tensors)
        or tracers.is_jit_tracing()
        or tracers.is_exporting_to_onnx()
    )


def _autocasts(tensors: Tensors) -> Sequence[torch.dtype | None]:
    return casts(tensors, *[autocast_dtype(tensors[0])] * len(tensors))


def _check_layer(tensors: Tensors, dims: int, engine: str) -> tuple[Tensor, Tensor]:
    """Returns the input, with a batch dimension, and the weight."""
    input, weight, bias = tensors
    stamp_graph()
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
    check_alike(weight, "weight", input, "input")
    if bias is not None:
        check_dense(bias, "bias")
        check_alike(bias, "bias", input, "input")
    return input if input.dim() == dims + 2 else input.unsqueeze(0), weight


def check_gradient_tensors(grad_output: Tensor, **others: Tensor) -> None:
    for name, tensor in {"grad_output": grad_output, **others}.items():
        check_tensor(tensor, name)
    if grad_output.dim() not in SHAPES:
        raise ValueError(
            f"grad_output must have shape {' or '.join(SHAPES.values())}, "
            f"but has shape {tuple(grad_output.shape)}"
        )
    for name, tensor in others.items():
        check_alike(tensor, name, grad_output, "grad_output")


def _geometry(
    shape: Shape, input_size: Shape, weight_size: Shape, steps: Steps, is_transposed: bool
) -> Geometry:
    """`shape` is that of grad_output, which gives a transposed convolution's output padding."""
    for name, size in (("input", input_size), ("weight", weight_size)):
        if len(size) != len(shape):
            raise ValueError(
                f"{name} must have {len(shape)} dimensions like grad_output, "
                f"but has shape {tuple(size)}"
            )
    geometry = make_geometry(weight_size, *steps, is_transposed)
    if is_transposed:
        least = least_transposed_size(input_size, weight_size, geometry)
        most = most_output_padding(geometry)
        extras = [min(max(n - m, 0), k) for n, m, k in zip(shape[2:], least, most, strict=True)]
        size = [n + extra for n, extra in zip(least, extras, strict=True)]
        expected = input_size[0], weight_size[1] * geometry.groups, *size
        geometry = with_output_padding(geometry, extras)
    else:
        expected = output_shape(input_size, weight_size, geometry)
    if tuple(shape) != expected:
        raise ValueError(f"grad_output must have shape {expected}, but has shape {tuple(shape)}")
    return geometry


def _as_shape(value: Any, name: str) -> Shape:
    """Checks a shape argument, and keeps symbolic sizes symbolic."""
    try:
        shape: Any = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in value]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, but is {value!r}") from None
    for n in shape:
        if n < 0:
            raise ValueError(f"{name} must not be negative, but is {value!r}")
    return tuple(shape)
