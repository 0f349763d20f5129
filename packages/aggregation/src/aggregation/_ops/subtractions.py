"""Each subtraction is linear, so it and its transpose give derivatives of every order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Operator
from gradops_utils.arguments import is_channels_last

from .. import _plain
from .._window import Window
from .library import PLANAR_GEOMETRY, Saved, _extension, as_features, empty_features

_TAIL = f"{PLANAR_GEOMETRY}, bool channels_last"


class _Linear(Operator):
    """An op that is linear in all its tensors together: its derivatives need none of them."""

    @staticmethod
    def save(ctx: Context, needs: Needs, first: Tensor, *_: Tensor) -> None:
        ctx.size, ctx.channels_last = first.shape[2:], is_channels_last(first)

    @staticmethod
    def jvp(
        op: Callable[..., Any],
        primals: Sequence[Tensor],
        tangents: Sequence[Tensor | None],
        options: Sequence[Any],
    ) -> Any:
        return op(*_zeros_for_none(tangents), *options)


class Subtraction(_Linear):
    schema = f"subtraction(Tensor input, {_TAIL}) -> Tensor"

    @staticmethod
    def fake(input: Tensor, *tail: Any) -> Tensor:
        window = _window(tail)
        height, width = window.output_size(input.shape[2:])
        return empty_features(input, (window.taps(), height * width), tail[-1])

    @staticmethod
    def reference(input: Tensor, *tail: Any) -> Tensor:
        return Subtraction2.reference(input, input, *tail)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        return (subtraction_grad_input(grad, ctx.size, *ctx.options[-6:-1], ctx.channels_last),)


class SubtractionGradInput(_Linear):
    schema = f"subtraction_grad_input(Tensor grad_output, SymInt[2] size, {_TAIL}) -> Tensor"

    @staticmethod
    def fake(grad_output: Tensor, size: list[int], *tail: Any) -> Tensor:
        return empty_features(grad_output, size, tail[-1])

    @staticmethod
    def reference(grad_output: Tensor, size: list[int], *tail: Any) -> Tensor:
        dx1 = _plain.subtract_grad_input1(grad_output, size, _window(tail))
        dx2 = _plain.subtract_grad_input2(grad_output, size, _window(tail))
        return as_features(dx1 + dx2, grad_output, tail[-1])

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        return (subtraction(grad, *ctx.options[-6:-1], ctx.channels_last),)


class Subtraction2(_Linear):
    schema = f"subtraction2(Tensor input1, Tensor input2, {_TAIL}) -> Tensor"

    @staticmethod
    def fake(input1: Tensor, input2: Tensor, *tail: Any) -> Tensor:
        return Subtraction.fake(input1, *tail)

    @staticmethod
    def reference(input1: Tensor, input2: Tensor, *tail: Any) -> Tensor:
        return as_features(_plain.subtract(input1, input2, _window(tail)), input1, tail[-1])

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        geometry = ctx.options[:-1]
        dx1, dx2 = subtraction2_grad_inputs(grad, ctx.size, *needs, *geometry, ctx.channels_last)
        return dx1 if needs[0] else None, dx2 if needs[1] else None


class Subtraction2GradInputs(_Linear):
    """Both gradients from one reading of grad_output. One that is not needed has no channels."""

    schema = (
        "subtraction2_grad_inputs(Tensor grad_output, SymInt[2] size, bool needs1, bool needs2, "
        f"{_TAIL}) -> (Tensor, Tensor)"
    )

    @staticmethod
    def fake(
        grad_output: Tensor, size: list[int], needs1: bool, needs2: bool, *tail: Any
    ) -> tuple[Tensor, Tensor]:
        return (
            empty_features(grad_output if needs1 else grad_output[:, :0], size, tail[-1]),
            empty_features(grad_output if needs2 else grad_output[:, :0], size, tail[-1]),
        )

    @staticmethod
    def reference(
        grad_output: Tensor, size: list[int], needs1: bool, needs2: bool, *tail: Any
    ) -> tuple[Tensor, Tensor]:
        window, nothing = _window(tail), grad_output[:, :0]
        dx1 = _plain.subtract_grad_input1(grad_output if needs1 else nothing, size, window)
        dx2 = _plain.subtract_grad_input2(grad_output if needs2 else nothing, size, window)
        return as_features(dx1, grad_output, tail[-1]), as_features(dx2, grad_output, tail[-1])

    @staticmethod
    def backward(
        ctx: Context, needs: Needs, saved: Saved, grad1: Tensor | None, grad2: Tensor | None
    ) -> Gradients:
        _, needs1, needs2, *tail = ctx.options
        grads = grad1 if needs1 else None, grad2 if needs2 else None
        if grads[0] is None and grads[1] is None:
            return (None,)
        return (subtraction2(*_zeros_for_none(grads), *tail[:-1], ctx.channels_last),)


def _window(options: Sequence[Any]) -> Window:
    """From arguments that end in `_TAIL`."""
    return Window(*options[-6:-1])


def _zeros_for_none(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    present = next(tensor for tensor in tensors if tensor is not None)
    return [torch.zeros_like(present) if tensor is None else tensor for tensor in tensors]


subtraction = _extension.define(Subtraction)
subtraction_grad_input = _extension.define(SubtractionGradInput)
subtraction2 = _extension.define(Subtraction2)
subtraction2_grad_inputs = _extension.define(Subtraction2GradInputs)
