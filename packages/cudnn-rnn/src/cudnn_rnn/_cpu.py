"""The native engine on the CPU. Each stage of a layer is one call into C++."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Tensors
from gradops_utils._torch_internals import keeps_graph, version_of
from gradops_utils.arguments import accumulator_dtype

from ._extension import define_inner, extension
from ._stack import GATES, TENSORS, WEIGHTS, Saved, Stack, Values, WeightPass

_THREE = "(Tensor, Tensor, Tensor)"
_forward = define_inner(
    f"_cpu_forward({TENSORS}, Tensor(a!) reserve, Tensor[] weights, str cell) -> {_THREE}"
)
_backward_data = define_inner(
    f"_cpu_backward_data({TENSORS}, Tensor(a!) reserve, Tensor grad_output, Tensor[] weights, "
    f"str cell, bool needs_input, bool needs_state) -> {_THREE}"
)
_backward_weight = define_inner(
    f"_cpu_backward_weight({TENSORS}, Tensor reserve, Tensor? output, Tensor[] weights, str cell, "
    "bool[] needs, int? sets) -> Tensor[]"
)
_row_width = cache(
    extension.define_query("_cpu_row_width(str cell, int hidden, int outputs) -> int")["cpu"]
)


def reads_output(stack: Stack) -> bool:
    return GATES[stack.cell] == 1


def reserve_bytes(stack: Stack, trims: bool) -> int | None:
    """The reserve's size, or None if that depends on the lengths."""
    if trims and stack.lengths is not None:
        return None
    return math.prod(stack.input.shape[:-1]) * _row_bytes(stack)


def _row_bytes(stack: Stack) -> int:
    width = _row_width(stack.cell, int(stack.hidden), int(stack.outputs))
    return stack.directions * width * accumulator_dtype(stack.input).itemsize


def forward(stack: Stack, keeps: bool, trims: bool) -> tuple[Values, Tensor]:
    size = reserve_bytes(stack, trims) if keeps else 0
    size = int(stack.lengths.sum()) * _row_bytes(stack) if size is None else size
    reserve = stack.input.new_empty(size, dtype=torch.uint8)
    return Values(*_forward(*stack.tensors, reserve, stack.weights, stack.cell)), reserve


def backward_data(
    stack: Stack, saved: Saved, grads: Values, needs_input: bool
) -> tuple[Values, WeightPass]:
    reserve, layer = saved.reserve, (stack.weights, stack.cell)
    output = saved.output if reads_output(stack) else None
    tensors = stack.input, grads.h, grads.c, *stack.schedule, reserve, grads.sequences
    results = Values(*_backward_data(*tensors, *layer, needs_input, True))

    def weight_pass(needs: Sequence[bool], sets: int | None) -> list[Tensor | None]:
        grads = _backward_weight(*stack.tensors, reserve, output, *layer, needs, sets)
        return [grad if needed else None for grad, needed in zip(grads, needs, strict=True)]

    return results, weight_pass


def is_stale(ctx: Context) -> bool:
    """Whether a pass that failed overwrote the reserve, or the model changed the saved output."""
    return ctx.is_spent or (ctx.output_version is not None and version_of(ctx.output_version) > 0)


def bind(
    stack: Stack, keeps: bool
) -> tuple[Callable[..., Tensors], Callable[..., Gradients] | None]:
    """Binds the op's two passes, for one layer whose sequences all have every step."""
    cell, size = stack.cell, math.prod(stack.input.shape[:-1]) * _row_bytes(stack) * keeps
    dtype, output_shape, projects = stack.input.dtype, stack.output_shape, stack.projects

    def forward(
        input: Tensor, h: Tensor, c: Tensor | None, *rest: Tensor | None
    ) -> tuple[Tensor, ...]:
        _, _, _, *weights = rest
        reserve = input.new_empty(size, dtype=torch.uint8)
        return *_forward(input, h, c, None, None, None, reserve, weights, cell), reserve

    def backward(ctx: Context, needs: Needs, saved: Tensors, *grads: Tensor | None) -> Gradients:
        reserve, output, input, h, c, _, _, _, *weights = saved
        if is_stale(ctx):
            output, _, _, reserve = forward(input, h, c, None, None, None, *weights)
        elif keeps_graph():
            reserve = reserve.clone()
        else:
            ctx.is_spent = True
        grad_output, grad_h, grad_c, _ = grads
        grad_output = h.new_zeros(()).expand(output_shape) if grad_output is None else grad_output
        if grad_h is None and grad_c is None and not projects:
            grad_h = grad_c = h.new_zeros(h.shape)
        grad_h = h.new_zeros(h.shape) if grad_h is None else grad_h
        grad_c = None if c is None else c.new_zeros(c.shape) if grad_c is None else grad_c

        given = input, grad_h, grad_c, None, None, None, reserve, grad_output
        needs_state = needs[1] or needs[2]
        results = [*_backward_data(*given, weights, cell, needs[0], needs_state), None, None, None]
        if any(wanted := needs[WEIGHTS:]):
            sources = input, h, c, None, None, None, reserve, output
            results += _backward_weight(*sources, weights, cell, wanted, None)
        results = [results[k] if needs[k] else None for k in range(len(needs))]
        return results if dtype.itemsize > 2 else [g if g is None else g.to(dtype) for g in results]

    return forward, backward if keeps else None
