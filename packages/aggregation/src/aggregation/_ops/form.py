"""The three faces of one trilinear form. Each one's derivatives are the other two."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Operator
from gradops_utils.arguments import is_channels_last

from .. import _plain
from .._window import Window
from .library import WINDOW, Saved, _extension, as_features, empty_features


class Aggregate(Operator):
    schema = f"aggregate(Tensor input, Tensor weight, {WINDOW}, bool channels_last) -> Tensor"

    @staticmethod
    def fake(input: Tensor, weight: Tensor, *tail: Any) -> Tensor:
        return empty_features(input, Window(*tail[:-1]).output_size(input.shape[2:]), tail[-1])

    @staticmethod
    def reference(input: Tensor, weight: Tensor, *tail: Any) -> Tensor:
        return as_features(_plain.aggregate(input, weight, Window(*tail[:-1])), input, tail[-1])

    @staticmethod
    def save(ctx: Context, needs: Needs, input: Tensor, weight: Tensor) -> None:
        ctx.save_for_backward(input if needs[1] else None, weight if needs[0] else None)
        ctx.size, ctx.channels_last = input.shape[2:], is_channels_last(input)
        ctx.groups, ctx.weight_dtype = weight.shape[1], weight.dtype

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        (input, weight), window = saved, ctx.options[:-1]
        dx = dw = None
        if needs[0]:
            dx = aggregate_transposed(grad, weight, ctx.size, *window, ctx.channels_last)
        if needs[1]:
            dw = correlate(grad, input, ctx.groups, ctx.weight_dtype, *window)
        return dx, dw


class AggregateTransposed(Operator):
    schema = (
        "aggregate_transposed(Tensor grad_output, Tensor weight, SymInt[] size, "
        f"{WINDOW}, bool channels_last) -> Tensor"
    )

    @staticmethod
    def fake(grad_output: Tensor, weight: Tensor, size: list[int], *tail: Any) -> Tensor:
        return empty_features(grad_output, size, tail[-1])

    @staticmethod
    def reference(grad_output: Tensor, weight: Tensor, size: list[int], *tail: Any) -> Tensor:
        dx = _plain.aggregate_transposed(grad_output, weight, size, Window(*tail[:-1]))
        return as_features(dx, grad_output, tail[-1])

    save = Aggregate.save

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        (grad_output, weight), window = saved, ctx.options[1:-1]
        dy = dw = None
        if needs[0]:
            dy = aggregate(grad, weight, *window, ctx.channels_last)
        if needs[1]:
            dw = correlate(grad_output, grad, ctx.groups, ctx.weight_dtype, *window)
        return dy, dw


class Correlate(Operator):
    schema = (
        "correlate(Tensor grad_output, Tensor input, SymInt groups, ScalarType dtype, "
        f"{WINDOW}) -> Tensor"
    )

    @staticmethod
    def fake(
        grad_output: Tensor, input: Tensor, groups: int, dtype: torch.dtype, *window: Any
    ) -> Tensor:
        shape = input.shape[0], groups, Window(*window).taps(), prod(grad_output.shape[2:])
        return input.new_empty(shape, dtype=dtype)

    @staticmethod
    def reference(
        grad_output: Tensor, input: Tensor, groups: int, dtype: torch.dtype, *window: Any
    ) -> Tensor:
        return _plain.correlate(grad_output, input, groups, Window(*window)).to(dtype).contiguous()

    @staticmethod
    def save(ctx: Context, needs: Needs, grad_output: Tensor, input: Tensor) -> None:
        ctx.save_for_backward(grad_output if needs[1] else None, input if needs[0] else None)
        ctx.size = input.shape[2:]
        ctx.channels_last = is_channels_last(grad_output), is_channels_last(input)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        (grad_output, input), window = saved, ctx.options[2:]
        dy = dx = None
        if needs[0]:
            dy = aggregate(input, grad, *window, ctx.channels_last[0])
        if needs[1]:
            dx = aggregate_transposed(grad_output, grad, ctx.size, *window, ctx.channels_last[1])
        return dy, dx


aggregate = _extension.define(Aggregate)
aggregate_transposed = _extension.define(AggregateTransposed)
correlate = _extension.define(Correlate)
