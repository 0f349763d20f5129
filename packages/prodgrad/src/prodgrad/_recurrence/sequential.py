"""The recurrence a step at a time, for lines whose steps must not be composed.

Under growing gates, the parts of a composed run can cancel where a loop would have been right.
Tensors here are (steps, lines), with the steps in the order that they are taken.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

MOST_GROWTH = 256
"""`kMostGrowth` of csrc/recurrence.h."""

Split = Callable[[Any], tuple[Any, int]]


def grows(gates: Tensor, restarts: Tensor) -> Tensor:
    """For each line, whether a product of consecutive gates is NaN or exceeds `MOST_GROWTH`."""
    most = math.log2(MOST_GROWTH)
    # A step that undoes all permitted growth is as good as a zero, and keeps the sums finite.
    logs = gates.abs().log2().clamp(min=-most).masked_fill(restarts[:, None], -most)
    totals = logs.cumsum(0)
    return ~(totals - totals.cummin(0).values.clamp(max=0) <= most).all(0)


def scan(gates: Tensor, inputs: Tensor, starts: Tensor, restarts: Tensor) -> tuple[Tensor, Tensor]:
    """The states' mantissas and exponents. Where a step restarts, `starts` is the state before it.

    Python's numbers take a microsecond for a step, which is less than one call of torch's.
    """
    split, flags = _split_complex if inputs.is_complex() else math.frexp, restarts.tolist()
    mantissas, exponents = torch.empty_like(inputs), torch.empty_like(inputs, dtype=torch.int64)
    for line in range(inputs.shape[1] if flags else 0):
        columns = (each[:, line].tolist() for each in (gates, inputs, starts))
        fields = zip(*_states(split, zip(*columns, flags, strict=True)), strict=True)
        for result, field in zip((mantissas, exponents), fields, strict=True):
            result[:, line] = result.new_tensor(field)
    return mantissas, exponents


def _states(split: Split, steps: Iterator[Any]) -> Iterator[tuple[Any, int]]:
    state, exponent = 0.0, 0
    for gate, input, start, restarts in steps:
        if restarts:
            state, exponent = split(start)
        if state:  # A zero stays zero times anything.
            factor, power = split(gate)
            state, exponent = state * factor, exponent + power
        term, power = split(input)
        if not state:
            state, exponent = term, power
        elif term:
            # A term far below the other is lost anyway, but an infinite one must not meet a zero.
            top = max(exponent, power)
            state = state * 2.0 ** max(exponent - top, -1000) + term * 2.0 ** max(
                power - top, -1000
            )
            exponent = top
        state, power = split(state)
        exponent += power
        yield state, exponent


def _split_complex(number: complex) -> tuple[complex, int]:
    _, power = math.frexp(max(abs(number.real), abs(number.imag)))
    return complex(math.ldexp(number.real, -power), math.ldexp(number.imag, -power)), power
