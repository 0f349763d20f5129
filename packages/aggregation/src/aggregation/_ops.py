"""The ops in `torch.ops.aggregation`, and their derivatives. csrc/ops.cpp implements them.

aggregation and its two gradients are the three faces of one trilinear form, and each subtraction is
the transpose of its gradient, so these seven ops give derivatives of every order.

A gradient op takes `size`, the input's (H, W). `channels_last` is the layout of an op's output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils import BuildInfo, Context, Extension, Gradients, Needs, Operator
from gradops_utils.arguments import is_channels_last, memory_format

from . import reference
from ._window import Window

Saved = Sequence[Tensor]

_WINDOW = "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, str pad_mode"
_TAIL = f"{_WINDOW}, bool channels_last"

_extension = Extension("aggregation")


def build_info() -> BuildInfo:
    """What was built, and what of it this process loaded."""
    return _extension.build_info()


class Aggregation(Operator):
    schema = f"aggregation(Tensor input, Tensor weight, {_TAIL}) -> Tensor"

    @staticmethod
    def fake(input: Tensor, weight: Tensor, *tail: Any) -> Tensor:
        return _empty(input, _window(tail).output_size(input.shape[2:]), tail)

    @staticmethod
    def reference(input: Tensor, weight: Tensor, *tail: Any) -> Tensor:
        return _finish(reference.aggregation(input, weight, *_window(tail)), input, tail)

    @staticmethod
    def save(ctx: Context, needs: Needs, input: Tensor, weight: Tensor) -> None:
        ctx.save_for_backward(input if needs[1] else None, weight if needs[0] else None)
        ctx.size, ctx.channels_last = input.shape[2:], is_channels_last(input)
        ctx.groups, ctx.weight_dtype = weight.shape[1], weight.dtype

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        input, weight = saved
        window = _window(ctx.options)
        dx = dw = None
        if needs[0]:
            dx = aggregation_grad_input(grad, weight, ctx.size, *window, ctx.channels_last)
        if needs[1]:
            dw = aggregation_grad_weight(grad, input, ctx.groups, ctx.weight_dtype, *window)
        return dx, dw


class AggregationGradInput(Operator):
    schema = (
        "aggregation_grad_input(Tensor grad_output, Tensor weight, SymInt[2] size, "
        f"{_TAIL}) -> Tensor"
    )

    @staticmethod
    def fake(grad_output: Tensor, weight: Tensor, size: list[int], *tail: Any) -> Tensor:
        return _empty(grad_output, size, tail)

    @staticmethod
    def reference(grad_output: Tensor, weight: Tensor, size: list[int], *tail: Any) -> Tensor:
        dx = reference._aggregation_grad_input(grad_output, weight, size, _window(tail))
        return _finish(dx, grad_output, tail)

    save = Aggregation.save

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        grad_output, weight = saved
        window = _window(ctx.options)
        dy = dw = None
        if needs[0]:
            dy = aggregation(grad, weight, *window, ctx.channels_last)
        if needs[1]:
            dw = aggregation_grad_weight(grad_output, grad, ctx.groups, ctx.weight_dtype, *window)
        return dy, dw


class AggregationGradWeight(Operator):
    schema = (
        "aggregation_grad_weight(Tensor grad_output, Tensor input, SymInt groups, "
        f"ScalarType dtype, {_WINDOW}) -> Tensor"
    )

    @staticmethod
    def fake(
        grad_output: Tensor, input: Tensor, groups: int, dtype: torch.dtype, *window: Any
    ) -> Tensor:
        batch, _, height, width = grad_output.shape
        return input.new_empty((batch, groups, Window(*window).taps(), height * width), dtype=dtype)

    @staticmethod
    def reference(
        grad_output: Tensor, input: Tensor, groups: int, dtype: torch.dtype, *window: Any
    ) -> Tensor:
        dw = reference._aggregation_grad_weight(grad_output, input, groups, Window(*window))
        return dw.to(dtype).contiguous()

    @staticmethod
    def save(ctx: Context, needs: Needs, grad_output: Tensor, input: Tensor) -> None:
        ctx.save_for_backward(grad_output if needs[1] else None, input if needs[0] else None)
        ctx.size, ctx.channels_last = input.shape[2:], is_channels_last(input)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        grad_output, input = saved
        tail = *ctx.options[2:], ctx.channels_last
        return (
            aggregation(input, grad, *tail) if needs[0] else None,
            aggregation_grad_input(grad_output, grad, ctx.size, *tail) if needs[1] else None,
        )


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
        return _empty(input, (window.taps(), height * width), tail)

    @staticmethod
    def reference(input: Tensor, *tail: Any) -> Tensor:
        return _finish(reference.subtraction(input, *_window(tail)), input, tail)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        return (subtraction_grad_input(grad, ctx.size, *_window(ctx.options), ctx.channels_last),)


class SubtractionGradInput(_Linear):
    schema = f"subtraction_grad_input(Tensor grad_output, SymInt[2] size, {_TAIL}) -> Tensor"

    @staticmethod
    def fake(grad_output: Tensor, size: list[int], *tail: Any) -> Tensor:
        return _empty(grad_output, size, tail)

    @staticmethod
    def reference(grad_output: Tensor, size: list[int], *tail: Any) -> Tensor:
        dx1 = reference._subtraction2_grad_input1(grad_output, size, _window(tail))
        dx2 = reference._subtraction2_grad_input2(grad_output, size, _window(tail))
        return _finish(dx1 + dx2, grad_output, tail)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        return (subtraction(grad, *_window(ctx.options), ctx.channels_last),)


class Subtraction2(_Linear):
    schema = f"subtraction2(Tensor input1, Tensor input2, {_TAIL}) -> Tensor"

    @staticmethod
    def fake(input1: Tensor, input2: Tensor, *tail: Any) -> Tensor:
        return Subtraction.fake(input1, *tail)

    @staticmethod
    def reference(input1: Tensor, input2: Tensor, *tail: Any) -> Tensor:
        return _finish(reference.subtraction2(input1, input2, *_window(tail)), input1, tail)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        window = _window(ctx.options)
        dx1, dx2 = subtraction2_grad_inputs(grad, ctx.size, *needs, *window, ctx.channels_last)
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
            _empty(grad_output if needs1 else grad_output[:, :0], size, tail),
            _empty(grad_output if needs2 else grad_output[:, :0], size, tail),
        )

    @staticmethod
    def reference(
        grad_output: Tensor, size: list[int], needs1: bool, needs2: bool, *tail: Any
    ) -> tuple[Tensor, Tensor]:
        window, nothing = _window(tail), grad_output[:, :0]
        dx1 = reference._subtraction2_grad_input1(grad_output if needs1 else nothing, size, window)
        dx2 = reference._subtraction2_grad_input2(grad_output if needs2 else nothing, size, window)
        return _finish(dx1, grad_output, tail), _finish(dx2, grad_output, tail)

    @staticmethod
    def backward(
        ctx: Context, needs: Needs, saved: Saved, grad1: Tensor | None, grad2: Tensor | None
    ) -> Gradients:
        _, needs1, needs2, *tail = ctx.options
        grads = grad1 if needs1 else None, grad2 if needs2 else None
        if grads[0] is None and grads[1] is None:
            return (None,)
        return (subtraction2(*_zeros_for_none(grads), *_window(tail), ctx.channels_last),)


def _window(options: Sequence[Any]) -> Window:
    """From arguments that end in `_TAIL`."""
    return Window(*options[-6:-1])


def _empty(like: Tensor, size: Sequence[int], tail: Sequence[Any]) -> Tensor:
    shape = *like.shape[:2], *size
    layout = memory_format(tail[-1])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _finish(result: Tensor, like: Tensor, tail: Sequence[Any]) -> Tensor:
    """A reference's result, in the dtype and layout that the kernels give."""
    return _empty(result.to(like.dtype), result.shape[2:], tail).copy_(result)


def _zeros_for_none(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    present = next(tensor for tensor in tensors if tensor is not None)
    return [torch.zeros_like(present) if tensor is None else tensor for tensor in tensors]


aggregation = _extension.define(Aggregation)
aggregation_grad_input = _extension.define(AggregationGradInput)
aggregation_grad_weight = _extension.define(AggregationGradWeight)
subtraction = _extension.define(Subtraction)
subtraction_grad_input = _extension.define(SubtractionGradInput)
subtraction2 = _extension.define(Subtraction2)
subtraction2_grad_inputs = _extension.define(Subtraction2GradInputs)
