"""Binds each op to an engine's kernels, and checks arguments, since anyone can call `torch.ops`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from gradops_utils import Gradients, Kernels, Needs
from gradops_utils.arguments import (
    accumulator_dtype,
    check_same_device,
    check_tensor,
)
from gradops_utils.conv.aten import Kernel, Optional
from gradops_utils.conv.cuda_routes import fused_route, tensor_core_multiple
from gradops_utils.conv.geometry import Geometry, Shape, check_op_arguments
from gradops_utils.conv.problem import Problem, Result
from gradops_utils.plans import on_first_use

from . import _native
from ._cudnn import Cudnn
from ._native import Native, router
from ._shapes import channels_last, channels_second, check_shape, y_shape
from ._staged import Empty, Staged, as_gradients


class Setup(NamedTuple):
    """The options that every op ends with."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    engine: str
    pad_channels: bool

    @staticmethod
    def of(geometry: Geometry, engine: str, pad_channels: bool) -> "Setup":
        stride, padding, dilation, groups, _ = geometry
        return Setup(stride, padding, dilation, groups, engine, pad_channels)

    def geometry(self) -> Geometry:
        return Geometry(self.stride, self.padding, self.dilation, self.groups)

    def pointwise(self) -> "Setup":
        return Setup((1, 1), (0, 0, 0, 0), (1, 1), 1, self.engine, self.pad_channels)


class Wanted(NamedTuple):
    """Which gradients to compute, by the names in the backward op's schema."""

    needs_x: bool
    needs_weight: bool
    needs_bias: bool
    needs_scale: bool
    needs_residual: bool


ONLY_WEIGHT = Wanted(False, True, False, False, False)
ONLY_BIAS = Wanted(False, False, True, False, False)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Optional,
    scale: Optional,
    residual: Optional,
    relu: bool,
    setup: Setup,
) -> tuple[Kernel, Callable[..., Gradients]]:
    """Checks the arguments, and binds the layer's forward and backward kernels."""
    problem = problem_of(x, x.shape, weight.shape, setup)
    y = channels_last(problem.output)
    _check(x, weight=(weight, weight.shape), residual=(residual, y))
    _check(x, bias=(bias, y[3:]), scale=(scale, y[3:]))
    epilogue = epilogue_steps(scale is not None, bias is not None, residual is not None, relu)
    forward = _engine(problem._replace(epilogue=epilogue), setup, ["output"])
    steps = epilogue_steps(scale is not None, False, False, relu)
    backward = on_first_use(partial(_gradients, problem, setup, steps))
    return partial(forward.conv2d, relu=relu), backward


def conv_transpose2d(
    x: Tensor, weight: Tensor, bias: Optional, shape: Shape, setup: Setup
) -> tuple[Kernel, Callable[..., Gradients]]:
    """Checks the arguments, and binds the layer's forward and backward kernels."""
    problem = problem_of(x, shape, weight.shape, setup)
    _check(x, x=(x, channels_last(problem.output)), weight=(weight, weight.shape))
    _check(x, bias=(bias, shape[3:]))
    forward = _engine(problem, setup, ["grad_input"]).conv_transpose2d
    return forward, on_first_use(partial(_transposed_gradients, problem, setup))


def conv2d_backward(
    grad_output: Tensor,
    x: Optional,
    weight: Optional,
    scale: Optional,
    y: Optional,
    x_shape: Shape,
    weight_shape: Shape,
    needs: Wanted,
    setup: Setup,
) -> Kernels:
    problem = problem_of(grad_output, x_shape, weight_shape, setup)
    shape = channels_last(problem.output)
    _check(grad_output, grad_output=(grad_output, shape), y=(y, shape), x=(x, x_shape))
    _check(grad_output, weight=(weight, weight_shape), scale=(scale, shape[3:]))
    lacks_x = x is None and (needs.needs_weight or needs.needs_scale)
    if lacks_x or (weight is None and (needs.needs_x or needs.needs_scale)):
        raise ValueError("the gradient of x needs weight, that of weight x, and that of scale both")
    steps = epilogue_steps(
        scale is not None or needs.needs_scale, needs == ONLY_BIAS, False, y is not None
    )
    backward = _gradients(problem, setup, steps)
    return Kernels(lambda grad, *saved: as_gradients(backward(grad, *saved, needs), grad))


def _gradients(
    problem: Problem, setup: Setup, steps: tuple[str, ...] = ()
) -> Callable[..., Gradients]:
    """The steps name the bias only if its gradient is all the work, which is routed apart."""
    problem = problem._replace(epilogue=steps)
    return _engine(problem, setup, ["grad_input", "grad_weight"]).conv2d_backward


def _transposed_gradients(problem: Problem, setup: Setup) -> Callable[..., Gradients]:
    """Binds the backward pass. The bias's gradient is that of a 1x1 layer with this output."""
    of_x, of_weight = _engine(problem, setup, ["output"]), _gradients(problem, setup)
    weight, geometry = (problem.input[1], problem.input[1], 1, 1), setup.pointwise().geometry()
    pointwise = problem._replace(weight=weight, output=problem.input, geometry=geometry)
    of_bias = _gradients(pointwise, setup, ("bias",))

    def backward(grad: Tensor, x: Optional, weight: Any, needs: Needs) -> Gradients:
        return (
            of_x.conv2d(grad, weight, None, None, None, False) if needs[0] else None,
            of_weight(x, grad, None, None, None, ONLY_WEIGHT)[1] if needs[1] else None,
            of_bias(grad, None, None, None, None, ONLY_BIAS)[2] if needs[2] else None,
        )

    return backward


def epilogue_steps(scale: bool, bias: bool, residual: bool, relu: bool) -> tuple[str, ...]:
    return tuple(compress(("scale", "bias", "residual", "relu"), (scale, bias, residual, relu)))


def _engine(problem: Problem, setup: Setup, results: Sequence[Result]) -> Any:
    """Each has the methods of `Staged`, as far as it can be routed to for these results."""
    engine = router.choose_fused(results, problem, setup.engine)
    if problem.is_empty:
        return Empty(problem)
    if engine == "native":
        return Native(problem)
    if engine == "cudnn":
        return Cudnn(problem, _staged(problem, setup, fused_route(results, problem).engine))
    return _staged(problem, setup, engine)


def _staged(problem: Problem, setup: Setup, engine: str) -> Staged:
    if engine == "aten":
        return Staged(problem)
    multiple = tensor_core_multiple(problem) if engine == "padded" and setup.pad_channels else 1
    return Staged(problem, multiple, _native.epilogue, _native.epilogue_backward)


def problem_of(first: Tensor, x: Shape, weight: Shape, setup: Setup) -> Problem:
    check_tensor(first, "the first tensor", ("N", "H", "W", "C"))
    if len(x) != 4 or len(weight) != 4:
        raise ValueError(f"x and weight must have 4 dimensions, but have shapes {x} and {weight}")
    geometry, sizes = setup.geometry(), (channels_second(x), channels_second(weight))
    check_op_arguments(*sizes, geometry)
    output = channels_second(y_shape(x, weight, geometry))
    return Problem(*sizes, output, geometry, first.dtype, first.device, channels_last=True)


def _check(first: Tensor, /, **tensors: tuple[Optional, Shape]) -> None:
    """Checks each tensor against its shape and `first`. 1-D ones have the accumulator's dtype."""
    for name, (tensor, shape) in tensors.items():
        if tensor is not None:
            check_same_device(tensor, name, first, "the first tensor")
            check_shape(tensor, name, shape)
            dtype = accumulator_dtype(first) if len(shape) == 1 else first.dtype
            if tensor.dtype != dtype:
                raise TypeError(f"{name} must be {dtype}, but is {tensor.dtype}")
