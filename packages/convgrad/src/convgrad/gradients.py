"""A convolution's gradients as functions, in 1, 2 or 3 dimensions. Each is differentiable.

The geometry is that of the forward call, and tensors have a batch dimension. If `transposed`, the
output padding is read off the shapes.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradops_utils.arguments import alike, autocast, check_tensor, is_channels_last
from gradops_utils.conv.engines import Engine, check_engine
from gradops_utils.conv.geometry import Ints, Padding, PaddingMode, Shape

from . import _ops
from ._problem import Problem, as_shape, check_rank

__all__ = [
    "conv_backward",
    "grad_bias",
    "grad_input",
    "grad_weight",
    "per_sample_grad_norm",
    "per_sample_grad_weight",
]


def conv_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    needs: Sequence[bool] = (True, True, True),
    engine: Engine = "auto",
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, the weight and the bias, with None where `needs` is false.

    The first two have the memory formats of `input` and `weight`.
    """
    if not isinstance(needs, (tuple, list)) or len(needs) != 3:
        raise ValueError(f"needs must be three bools, but is {needs!r}")
    grad_output, input, weight = _tensors(grad_output, input=input, weight=weight)
    options = stride, padding, dilation, groups, padding_mode, transposed, engine
    problem = Problem(grad_output, input.shape, weight.shape, *options)
    return (
        problem.grad_input(weight, is_channels_last(input)) if needs[0] else None,
        problem.grad_weight(input, is_channels_last(weight)) if needs[1] else None,
        _ops.grad_bias(grad_output, 1, engine) if needs[2] else None,
    )


def grad_input(
    input_size: Shape,
    weight: Tensor,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """The gradient of an input of that shape, in the memory format of `grad_output`."""
    grad_output, weight = _tensors(grad_output, weight=weight)
    options = stride, padding, dilation, groups, padding_mode, transposed, engine
    problem = Problem(grad_output, as_shape(input_size, "input_size"), weight.shape, *options)
    return problem.grad_input(weight, is_channels_last(grad_output))


def grad_weight(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """The gradient of a weight of that shape, in the memory format of `input`."""
    options = stride, padding, dilation, groups, padding_mode, transposed, engine
    problem, input = weight_problem(input, weight_size, grad_output, *options)
    return problem.grad_weight(input, is_channels_last(input))


def grad_bias(grad_output: Tensor, *, engine: Engine = "auto") -> Tensor:
    """The sum over all but the channels."""
    check_engine(engine)
    return _ops.grad_bias(*_tensors(grad_output), 1, engine)


def per_sample_grad_weight(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Each sample's term of the weight's gradient: (N, *weight_size), contiguous."""
    options = stride, padding, dilation, groups, padding_mode, transposed, engine
    problem, input = weight_problem(input, weight_size, grad_output, *options)
    return problem.per_sample_grad_weight(input)


def per_sample_grad_norm(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """The L2 norm of each of those terms, (N,), without ever holding them all."""
    options = stride, padding, dilation, groups, padding_mode, transposed, engine
    problem, input = weight_problem(input, weight_size, grad_output, *options)
    return problem.per_sample_grad_norm(input).to(input.dtype)


def weight_problem(
    input: Tensor, weight_size: Shape, grad_output: Tensor, *options: Any
) -> tuple[Problem, Tensor]:
    """With the input after autocast."""
    grad_output, input = _tensors(grad_output, input=input)
    return Problem(grad_output, input.shape, as_shape(weight_size, "weight_size"), *options), input


def _tensors(grad_output: Tensor, **others: Tensor) -> list[Tensor]:
    """All of them, checked, after autocast."""
    for name, tensor in {"grad_output": grad_output, **others}.items():
        check_tensor(tensor, name)
    check_rank(grad_output.shape, "grad_output")
    grad_output = autocast(grad_output)
    rest = [alike(tensor, name, grad_output, "grad_output") for name, tensor in others.items()]
    return [grad_output, *rest]
