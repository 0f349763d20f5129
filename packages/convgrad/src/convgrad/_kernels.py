"""Binds each op to an engine's kernels, and checks arguments, since anyone can call `torch.ops`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Kernels, Needs, Tensors
from gradops_utils.arguments import (
    accumulator_dtype,
    check_same_device,
    check_tensor,
    is_channels_last,
)
from gradops_utils.conv import aten
from gradops_utils.conv.aten import Kernel, Optional
from gradops_utils.conv.engines import check_engine
from gradops_utils.conv.geometry import Geometry, Shape, check_op_arguments
from gradops_utils.conv.problem import Problem, Result
from gradops_utils.conv.tensors import check_bias, dense_strides, empty, in_format
from gradops_utils.errors import as_torchs
from gradops_utils.plans import on_first_use

from . import _fallback, _gram, _native, _patches
from ._native import router

LAYER: tuple[Result, ...] = "output", "grad_input", "grad_weight"


class Operands(NamedTuple):
    """What a layer's gradients must know of its features and weight, which may not be saved."""

    size: Shape
    kernel_size: Shape
    features_layout: bool
    weight_layout: bool

    @staticmethod
    def of(features: Tensor, weight: Tensor) -> "Operands":
        layouts = is_channels_last(features), is_channels_last(weight)
        return Operands(features.shape[2:], weight.shape[2:], *layouts)


def save(
    operands: Operands, ctx: Context, needs: Needs, features: Tensor, weight: Tensor, bias: Optional
) -> None:
    ctx.operands = operands
    ctx.save_for_backward(features if needs[1] else None, weight if needs[0] else None)


def convolution(
    input: Tensor, weight: Tensor, bias: Optional, geometry: Geometry, engine: str, layout: bool
) -> Kernels:
    _check_alike(input, weight, bias)
    problem = _problem(input.shape, weight.shape, geometry, input, layout)
    check_bias(bias, problem.output[1])
    operands = Operands.of(input, weight)
    backward = on_first_use(partial(_backward, problem, operands, engine, False))
    return Kernels(_output(problem, engine), backward, partial(save, operands))


def grad_input(
    grad_output: Tensor,
    weight: Tensor,
    bias: Optional,
    size: Shape,
    geometry: Geometry,
    engine: str,
    layout: bool,
) -> Kernels:
    _check_alike(grad_output, weight, bias)
    shape = len(grad_output), weight.shape[1] * geometry.groups, *size
    problem = _problem(shape, weight.shape, geometry, grad_output, layout, grad_output.shape)
    check_bias(bias, shape[1])
    forward = _grad_input(problem, engine, has_bias=bias is not None)
    operands = Operands.of(grad_output, weight)
    backward = on_first_use(partial(_backward, problem, operands, engine, True))
    return Kernels(forward, backward, partial(save, operands))


def grad_weight(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Shape,
    sets: int,
    geometry: Geometry,
    engine: str,
    layout: bool,
) -> Kernels:
    problem = _weight_problem(grad_output, input, kernel_size, geometry)
    _check_sets(sets, len(input))
    return Kernels(_grad_weight(problem, engine, layout and input.dim() > 3, sets))


def grad_weight_norm(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry, engine: str
) -> Kernels:
    problem = _weight_problem(grad_output, input, kernel_size, geometry)
    route, wide = router.choose("norm", problem, engine), accumulator_dtype(input)
    if problem.is_empty:
        return Kernels(lambda _, input: input.new_zeros(len(input), dtype=wide))
    if route == "native":
        return Kernels(_native.grad_weight_norm(problem))
    module = {"aten": _fallback, "gram": _gram, "patches": _patches}[route]
    return Kernels(partial(module.grad_weight_norm, problem))


def grad_bias(grad_output: Tensor, sets: int, engine: str) -> Kernels:
    _check_alike(grad_output)
    _check_sets(sets, len(grad_output))
    kernel = _grad_bias(grad_output.device, engine)
    return Kernels(lambda grad_output: kernel(grad_output, sets))


def lower(
    features: Tensor,
    weight: Tensor,
    bias: Optional,
    problem: Problem,
    engine: str,
    transposed: bool,
) -> Optional:
    """ATen's own convolution, if that computes the whole layer at any of its possible sizes."""
    is_dynamic = any(isinstance(n, torch.SymInt) for n in (*problem.input, *problem.weight))
    if is_dynamic and not router.is_on_aten_at_any_size(problem, engine):
        return None
    if not is_on_aten(problem, "torch" if is_dynamic else engine, LAYER, transposed):
        return None
    if bias is None or sums_bias_on_aten(problem, engine, transposed):
        return aten.traced(features, weight, bias, problem, transposed)
    column = bias.view(-1, *[1] * len(problem.kernel_size))
    return aten.traced(features, weight, None, problem, transposed).add_(column)


def sums_bias_on_aten(problem: Problem, engine: str, transposed: bool) -> bool:
    """On the CPU, ATen adds a bias's gradient in one float32 run. A long one can be 0.4% off."""
    if engine == "torch" or problem.device.type != "cpu" or problem.dtype != torch.float32:
        return True
    batch, _, *size = problem.input if transposed else problem.output
    return batch * math.prod(size) <= 2**14


def is_on_aten(
    problem: Problem, engine: str, results: tuple[Result, ...], transposed: bool
) -> bool:
    is_routed = all(router.choose(result, problem, engine) == "aten" for result in results)
    return is_routed and not problem.is_empty and aten.takes_as_given(problem, transposed)


def _output(problem: Problem, engine: str) -> Kernel:
    route = router.choose("output", problem, engine)
    if problem.is_empty:
        return partial(_only_bias, problem.output, problem.channels_last)
    return _native.output(problem) if route == "native" else aten.output(problem)


def _grad_input(problem: Problem, engine: str, has_bias: bool = False) -> Kernel:
    route = router.choose("grad_input", problem, engine)
    if problem.is_empty:
        return partial(_only_bias, problem.input, problem.channels_last)
    return _native.grad_input(problem) if route == "native" else aten.grad_input(problem, has_bias)


def _grad_weight(problem: Problem, engine: str, layout: bool, sets: int = 1) -> Kernel:
    route = router.choose("grad_weight" if sets == 1 else "per_sample", problem, engine)
    if problem.is_empty:
        return partial(_only_bias, (sets * problem.weight[0], *problem.weight[1:]), layout)
    if route == "native":
        return _native.grad_weight(problem, sets, layout)
    if sets > 1:
        module = _patches if route == "patches" else _fallback
        return partial(module.grad_weight, problem, sets, layout)
    kernel = aten.grad_weight(problem)
    return lambda grad, input: in_format(kernel(grad, input).to(problem.dtype), layout)


def _grad_bias(device: torch.device, engine: str) -> Kernel:
    check_engine(engine, device)
    is_served = engine == "auto" and _native.extension.backend(device) == "cpu"
    return _native.grad_bias if is_served or engine == "native" else _fallback.grad_bias


def _backward(
    problem: Problem, operands: Operands, engine: str, transposed: bool
) -> Callable[..., Gradients]:
    """A layer's ordinary backward pass. Each gradient has the format of its tensor."""
    problem = problem._replace(channels_last=operands.features_layout)
    layout, of_bias = operands.weight_layout, _grad_bias(problem.device, engine)
    results: tuple[Result, ...] = "output" if transposed else "grad_input", "grad_weight"

    if is_on_aten(problem, engine, results, transposed):
        backward = aten.Convolution(problem, transposed).backward
        strides = dense_strides(problem.weight, layout)
        has_bias = sums_bias_on_aten(problem, engine, transposed)

        def in_one_call(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
            features, weight = saved
            # For the bias alone, oneDNN would compute the weight's gradient too.
            mask = needs[0], needs[1], needs[2] and needs[1] and has_bias
            dx, dw, db = backward(grad, features, weight, mask) if any(mask) else (None,) * 3
            if dw is not None and dw.stride() != strides:
                dw = in_format(dw, layout)
            return dx, dw, of_bias(grad, 1) if needs[2] and db is None else db

        return in_one_call

    of_features = _output(problem, engine) if transposed else _grad_input(problem, engine)
    of_weight = _grad_weight(problem, engine, layout)

    def one_by_one(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
        features, weight = saved
        operands = (features, grad) if transposed else (grad, features)
        return (
            of_features(grad, weight, None) if needs[0] else None,
            of_weight(*operands) if needs[1] else None,
            of_bias(grad, 1) if needs[2] else None,
        )

    is_native = all(router.choose(result, problem, engine) == "native" for result in results)
    if transposed or not is_native or not _native.has_gradients(problem):
        return one_by_one
    of_both = _native.gradients(problem, layout)

    def together(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
        if not (needs[0] and needs[1]):
            return one_by_one(ctx, needs, saved, grad)
        return *of_both(grad, *saved), of_bias(grad, 1) if needs[2] else None

    return together


def _only_bias(
    shape: Shape, layout: bool, first: Tensor, _: Tensor, bias: Optional = None
) -> Tensor:
    """The result of an empty convolution: the bias, or zeros."""
    result = empty(shape, first, layout)
    return result.zero_() if bias is None else result.copy_(bias.view(-1, *[1] * (len(shape) - 2)))


def _problem(
    input: Shape,
    weight: Shape,
    geometry: Geometry,
    like: Tensor,
    layout: bool,
    grad_output: Shape | None = None,
) -> Problem:
    try:
        check_op_arguments(input, weight, geometry)
    except ValueError as error:  # A drop-in's padding, which may be symbolic, is bounded only here.
        raise as_torchs(error) from None
    problem = Problem.of(input, weight, geometry, like, layout)
    if grad_output not in (None, problem.output):
        raise ValueError(f"grad_output must have shape {problem.output}, but has {grad_output}")
    return problem


def _weight_problem(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry
) -> Problem:
    _check_alike(grad_output, input)
    weight = grad_output.shape[1], input.shape[1] // max(geometry.groups, 1), *kernel_size
    layout = is_channels_last(input)
    return _problem(input.shape, weight, geometry, input, layout, tuple(grad_output.shape))


def _check_alike(first: Tensor, second: Optional = None, bias: Optional = None) -> None:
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
