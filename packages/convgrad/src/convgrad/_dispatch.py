"""What an op does on a device: it checks, deals with empty tensors, and picks an engine."""

from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradops_utils.arguments import (
    accumulator_dtype,
    check_same_device,
    check_tensor,
    is_channels_last,
)
from gradops_utils.conv.geometry import Geometry, Shape, check_op_arguments, output_shape
from gradops_utils.conv.onednn import has_onednn
from gradops_utils.conv.tensors import check_bias, empty

from ._routing import Job, Result, choose


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *tail: Any) -> Tensor:
    geometry, engine, channels_last = _parse(tail)
    _check_alike(input, weight, bias)
    problem = input.shape, weight.shape, geometry, engine, channels_last
    chosen, shape = _plan("output", *problem, input.dtype, input.device, has_onednn())
    check_bias(bias, shape[1])
    if input.numel() and weight.numel():
        return chosen.output(input, weight, bias, geometry, channels_last)
    return _without_terms(shape, input, bias, channels_last)


def grad_input(
    grad_output: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, *tail: Any
) -> Tensor:
    geometry, engine, channels_last = _parse(tail)
    _check_alike(grad_output, weight, bias)
    shape = len(grad_output), weight.shape[1] * geometry.groups, *size
    problem = shape, weight.shape, geometry, engine, channels_last
    chosen = _plan_gradient("grad_input", grad_output, *problem)
    check_bias(bias, shape[1])
    if grad_output.numel() and all(shape):
        return chosen.grad_input(grad_output, weight, bias, size, geometry, channels_last)
    return _without_terms(shape, weight, bias, channels_last)


def grad_weight(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, sets: int, *tail: Any
) -> Tensor:
    geometry, engine, channels_last = _parse(tail)
    shape = _weight_shape(grad_output, input, kernel_size, geometry)
    problem = input.shape, shape, geometry, engine, is_channels_last(input)
    chosen = _plan_gradient("grad_weight" if sets == 1 else "per_sample", grad_output, *problem)
    _check_sets(sets, len(input))
    if grad_output.numel() and input.numel():
        return chosen.grad_weight(grad_output, input, kernel_size, sets, geometry, channels_last)
    return _without_terms((sets * shape[0], *shape[1:]), input, None, channels_last)


def grad_weight_norm(grad_output: Tensor, input: Tensor, kernel_size: Shape, *tail: Any) -> Tensor:
    geometry, engine, _ = _parse((*tail, False))
    shape = _weight_shape(grad_output, input, kernel_size, geometry)
    chosen = _plan_gradient("norm", grad_output, input.shape, shape, geometry, engine, False)
    if grad_output.numel() and input.numel():
        return chosen.grad_weight_norm(grad_output, input, kernel_size, geometry)
    return input.new_zeros(len(input), dtype=accumulator_dtype(input))


def grad_bias(grad_output: Tensor, sets: int, engine: str) -> Tensor:
    _check_alike(grad_output)
    _check_sets(sets, len(grad_output))
    chosen = choose(engine, grad_output.device)
    if grad_output.numel():
        return chosen.grad_bias(grad_output, sets)
    return grad_output.new_zeros(sets * grad_output.shape[1])


def _without_terms(shape: Shape, like: Tensor, bias: Tensor | None, channels_last: bool) -> Tensor:
    result = empty(shape, like, channels_last)
    return result.zero_() if bias is None else result.copy_(bias.view(-1, *[1] * (len(shape) - 2)))


def _parse(tail: tuple[Any, ...]) -> tuple[Geometry, str, bool]:
    stride, padding, dilation, groups, padding_mode, engine, channels_last = tail
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), groups, padding_mode)
    return geometry, engine, channels_last and len(stride) > 1


@lru_cache(maxsize=4096)
def _plan(
    result: Result,
    input_size: Shape,
    weight_size: Shape,
    geometry: Geometry,
    engine: str,
    channels_last: bool,
    dtype: torch.dtype,
    device: torch.device,
    may_use_onednn: bool,
) -> tuple[ModuleType, Shape]:
    """The engine, and the output's shape."""
    check_op_arguments(input_size, weight_size, geometry)
    shape = output_shape(input_size, weight_size, geometry)
    job = Job(
        result, input_size, weight_size, shape, geometry, dtype, channels_last, may_use_onednn
    )
    return choose(engine, device, job), shape


def _plan_gradient(result: Result, grad_output: Tensor, *problem: Any) -> ModuleType:
    chosen, shape = _plan(result, *problem, grad_output.dtype, grad_output.device, has_onednn())
    if grad_output.shape != shape:
        raise ValueError(f"grad_output must have shape {shape}, but has {tuple(grad_output.shape)}")
    return chosen


def _weight_shape(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry
) -> Shape:
    _check_alike(grad_output, input)
    return grad_output.shape[1], input.shape[1] // max(geometry.groups, 1), *kernel_size


def _check_alike(first: Tensor, second: Tensor | None = None, bias: Tensor | None = None) -> None:
    check_tensor(first, "the first tensor")
    if not 3 <= first.dim() <= 5 or (second is not None and second.dim() != first.dim()):
        raise ValueError("the tensors must all have 3, 4 or 5 dimensions")
    for other in (second, bias):
        if other is not None:
            check_same_device(other, "every tensor", first, "the first")
            if other.dtype != first.dtype:
                raise TypeError(f"every tensor must be {first.dtype}, but one is {other.dtype}")


def _check_sets(sets: int, batch: int) -> None:
    if (batch % sets if sets > 0 else sets or batch) != 0:
        raise ValueError(f"sets must divide the batch of {batch}, but is {sets}")
