"""The complex recurrence in plain torch, which serves every device.

It is a loop over the steps, unless composing them is both quicker and safe. A line that comes out
non-finite is done again in extended range, in case it only overflowed on the way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import sequential
from .steps import Steps

# On the CPU, a loop's call for each step costs about as much as composing this many lines.
_LINES_WORTH_A_CALL = 32


def scan(
    steps: Steps, output: Tensor, inputs: Tensor, gates: Tensor, initial: Tensor | None
) -> None:
    gates = gates.expand_as(inputs)
    scales, shifts, start = gates, inputs, initial
    if steps.is_segmented:
        gates, inputs = gates.where(steps.is_covered, 0), inputs.where(steps.is_covered, 0)
        scales, shifts, start = gates.where(~steps.is_first, 0), inputs, None
        if initial is not None:
            shifts = shifts + (gates * steps.spread(initial)).where(steps.is_first, 0)

    is_wide = output.is_cpu and output.numel() >= _LINES_WORTH_A_CALL * steps.length
    if is_wide or sequential.grows(steps.to_lines(gates), steps.restarts()).any():
        _loop(steps, output, scales, shifts, start)
    else:
        scales, shifts = steps.to_lines(scales), steps.to_lines(shifts).clone()
        if start is not None:
            shifts[0] += scales[0] * start.flatten()
        output.copy_(steps.from_lines(_solve(Run(*_normalised(scales), shifts))))

    is_spoiled = ~torch.view_as_real(output).sum(steps.dim).isfinite().all(-1).flatten()
    if is_spoiled.any():
        starts = steps.before(torch.zeros_like(inputs), initial)
        a, b, h = (steps.to_lines(each)[:, is_spoiled] for each in (gates, inputs, starts))
        lines = steps.to_lines(output)
        mantissas, exponents = sequential.scan(a, b, h, steps.restarts())
        lines[:, is_spoiled] = _scaled(mantissas, exponents.to(mantissas.real.dtype))
        output.copy_(steps.from_lines(lines).clone())


def _loop(
    steps: Steps, output: Tensor, gates: Tensor, inputs: Tensor, start: Tensor | None
) -> None:
    state = None if start is None else start.squeeze(steps.dim)
    slices = list(zip(*(each.unbind(steps.dim) for each in (output, gates, inputs)), strict=True))
    for out, gate, input in reversed(slices) if steps.reverse else slices:
        state = out.copy_(input) if state is None else torch.addcmul(input, gate, state, out=out)


class Run(NamedTuple):
    """Steps that take a state to mantissa * 2**exponent * state + shift."""

    mantissa: Tensor
    exponent: Tensor
    shift: Tensor

    def take(self, steps: slice) -> "Run":
        return Run(*(field[steps] for field in self))

    def of(self, state: Tensor) -> Tensor:
        return _scaled(self.mantissa * state, self.exponent) + self.shift

    def after(self, first: "Run") -> "Run":
        mantissa, exponent = _normalised(self.mantissa * first.mantissa)
        return Run(mantissa, exponent + self.exponent + first.exponent, self.of(first.shift))


def _solve(runs: Run) -> Tensor:
    """Joins neighbouring steps in pairs, log2(n) times over, in O(n) work."""
    count, result = len(runs.shift), runs.shift.clone()
    if count > 1:
        result[1::2] = _solve(runs.take(slice(1, None, 2)).after(runs.take(slice(0, -1, 2))))
        result[2::2] = runs.take(slice(2, None, 2)).of(result[1:-1:2])
    return result


def _normalised(number: Tensor) -> tuple[Tensor, Tensor]:
    exponent = torch.view_as_real(number).abs().amax(-1).log2().floor().nan_to_num(0, 0, 0)
    return _scaled(number, -exponent), exponent


def _scaled(number: Tensor, exponent: Tensor) -> Tensor:
    """In three factors, a power of two beyond the range still leaves a zero as it is."""
    largest = 1000 if number.dtype == torch.complex128 else 120
    exponent = exponent.clamp(-3 * largest, 3 * largest)[..., None]
    third = (exponent / 3).trunc()
    power, rest = third.exp2(), (exponent - 2 * third).exp2()
    return torch.view_as_complex(torch.view_as_real(number) * power * power * rest)
