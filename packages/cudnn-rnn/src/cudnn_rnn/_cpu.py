"""The native engine on the CPU. Each stage of a layer is one call into C++."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils.arguments import accumulator_dtype

from ._extension import define_inner
from ._stack import GATES, TENSORS, Kept, Stack, Values, WeightPass

_THREE = "(Tensor, Tensor, Tensor)"
_forward = define_inner(
    f"_cpu_forward({TENSORS}, Tensor(a!) reserve, Tensor[] weights, str cell) -> {_THREE}"
)
_backward_data = define_inner(
    f"_cpu_backward_data({TENSORS}, Tensor(a!) reserve, Tensor grad_output, Tensor[] weights, "
    f"str cell, bool needs_input) -> {_THREE}"
)
_backward_weight = define_inner(
    f"_cpu_backward_weight({TENSORS}, Tensor reserve, Tensor? output, Tensor[] weights, str cell, "
    "bool[] needs, int? sets) -> Tensor[]"
)


def reads_output(stack: Stack) -> bool:
    return GATES[stack.cell] == 1


def reserve_bytes(stack: Stack, trims: bool) -> int | None:
    """As `RowLayout` of csrc/cpu/layer.h has it. None if that depends on the lengths."""
    if trims and stack.lengths is not None:
        return None
    return math.prod(stack.input.shape[:-1]) * _row_bytes(stack)


def _row_bytes(stack: Stack) -> int:
    hidden, outputs = ((size + 15) // 16 * 16 for size in (stack.hidden, stack.outputs))
    slots = 4 + (stack.c is not None)
    width = hidden if reads_output(stack) else slots * hidden + (1 + stack.projects) * outputs
    return stack.directions * width * accumulator_dtype(stack.input).itemsize


def forward(stack: Stack, keeps: bool, trims: bool) -> tuple[Values, Tensor]:
    size = reserve_bytes(stack, trims) if keeps else 0
    size = int(stack.lengths.sum()) * _row_bytes(stack) if size is None else size
    reserve = stack.input.new_empty(size, dtype=torch.uint8)
    return Values(*_forward(*stack.tensors, reserve, stack.weights, stack.cell)), reserve


def backward_data(
    stack: Stack, kept: Kept, grads: Values, needs_input: bool
) -> tuple[Values, WeightPass]:
    reserve, layer = kept.reserve, (stack.weights, stack.cell)
    output = kept.output if reads_output(stack) else None
    tensors = stack.input, grads.h, grads.c, *stack.schedule, reserve, grads.sequences
    results = Values(*_backward_data(*tensors, *layer, needs_input))

    def weight_pass(needs: Sequence[bool], sets: int | None) -> list[Any]:
        grads = _backward_weight(*stack.tensors, reserve, output, *layer, needs, sets)
        return [grad if needed else None for grad, needed in zip(grads, needs, strict=True)]

    return results, weight_pass
