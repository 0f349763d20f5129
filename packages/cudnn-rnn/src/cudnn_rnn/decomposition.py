"""Rewrites an exported recurrence in torch's own ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals.recurrent import scan
from gradops_utils.arguments import accumulator_dtype

from . import _fallback, _ops, reference
from ._packing import Packing
from ._stack import Setup, Stack, Values, Weights

__all__ = ["decompositions"]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions`, whose result needs no gradops.

    A static number of steps is unrolled, and a dynamic one becomes torch's `scan`.
    """
    return {_ops.recurrence.overload: _recurrence}


def _recurrence(*args: Any) -> tuple[Tensor, ...]:
    *tensors, weights, cell, bidirectional, engine, _, _ = args
    stack = Stack.of((*tensors, *weights), Setup(cell, bidirectional, engine))
    output, h, c = _fallback.results(stack) if isinstance(stack.steps, int) else _scanned(stack)
    nothing = h.new_empty(0)
    return output, h, nothing if c is None else c, nothing.byte()


def _scanned(stack: Stack) -> Values:
    packing, wide = Packing(stack), stack.map(lambda each: each.to(accumulator_dtype(each)))
    sequences, finals = packing.pad(wide.input), []
    live = reference.live_steps(sequences, packing.lengths).contiguous()
    resets = torch.zeros_like(live) if stack.resets is None else stack.resets.unsqueeze(2) & live
    groups = wide.grouped()
    for first in range(0, len(groups), stack.directions):
        outputs = []
        for index in range(first, first + stack.directions):
            steps = [torch.where(live, sequences, 0), live, resets]
            steps = [each.flip(0) for each in steps] if index > first else steps
            state = [part[index].clone() for part in (wide.h, wide.c) if part is not None]
            *state, output = _sweep(stack.cell, groups[index], state, steps)
            outputs.append(output.flip(0) if index > first else output)
            finals.append(state)
        sequences = torch.cat(outputs, 2)
    results = packing.pack(sequences), *map(torch.stack, zip(*finals, strict=True))
    output, h, *c = (each.to(stack.input.dtype) for each in results)
    return Values(output, h, c[0] if c else None)


def _sweep(cell: str, weights: Weights, state: list[Tensor], steps: list[Tensor]) -> Any:
    """One direction of one layer: each part of its final state, and its output."""
    parts = len(state)

    def step(*operands: Any) -> list[Tensor]:
        h, c = operands[0], operands[1] if parts == 2 else None
        input, live, resets, *constants = operands[parts:]
        own = Weights._make(None if each is None else constants.pop(0) for each in weights)
        output, final, _ = reference.sweep(
            cell, input[None], (h, c), own, live[None], resets[None, :, 0], False
        )
        return [*final[:parts], output[0]]  # type: ignore[list-item]

    return scan(step, state, steps, [each for each in weights if each is not None])
