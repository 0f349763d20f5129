"""Complex recurrences, composed of torch's ops, which autograd differentiates.

Neighbouring steps are joined in pairs, log2(n) times over, in O(n) work. A product of gates keeps
its exponent apart, so that it neither overflows nor underflows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._fallback import check_offset_values
from .steps import Setup, Steps


class Run(NamedTuple):
    """Steps that take a state to mantissa * 2**exponent * state + shift."""

    mantissa: Tensor
    exponent: Tensor
    shift: Tensor
    restarts: Tensor
    """Whether a segment starts within them, so that nothing earlier may pass."""

    def take(self, steps: slice) -> "Run":
        return Run(*(field[steps] for field in self))

    def of(self, state: Tensor) -> Tensor:
        scaled = self.mantissa * self._passed(state)
        # In three factors, a power of two beyond the range still leaves a zero as it is.
        largest = 1000 if scaled.dtype == torch.complex128 else 120
        third = (self.exponent / 3).trunc().clamp(-largest, largest)
        rest = (self.exponent - 2 * third).clamp(-largest, largest)
        return scaled * third.exp2() * third.exp2() * rest.exp2() + self.shift

    def after(self, first: "Run") -> "Run":
        mantissa, exponent = _normalised(self.mantissa * self._passed(first.mantissa))
        exponent = exponent + self.exponent + first.exponent.where(~self.restarts, 0)
        return Run(mantissa, exponent, self.of(first.shift), self.restarts | first.restarts)

    def _passed(self, earlier: Tensor) -> Tensor:
        """A zero gate also stops a state that has overflowed."""
        return earlier.where(~self.restarts & (earlier.isfinite() | (self.mantissa != 0)), 0)


def scan(
    inputs: Tensor,
    gates: Tensor | None,
    initial: Tensor | None,
    offsets: Tensor | None,
    setup: Setup,
) -> Tensor:
    dim, flipped = setup.dim, [0] * setup.reverse
    if offsets is not None and offsets.is_cpu and not torch.compiler.is_compiling():
        check_offset_values(offsets, inputs.shape[dim])
    wide = torch.complex128 if inputs.is_cpu else torch.promote_types(inputs.dtype, torch.complex64)
    steps = Steps(inputs, offsets, dim, setup.reverse)
    gates = (
        inputs.new_full([1] * inputs.dim(), setup.gate, dtype=wide)
        if gates is None
        else gates.to(wide)
    )
    gates, shift = (each.where(steps.is_covered, 0) for each in (gates, inputs.to(wide)))
    if initial is not None:
        shift = shift + gates.where(steps.is_first, 0) * steps.before(
            torch.zeros_like(shift), initial
        )
    restarts = steps.is_first[(None,) * dim]
    fields = *_normalised(gates), shift, restarts
    states = _solve(Run(*(each.movedim(dim, 0).flip(flipped) for each in fields)))
    return states.flip(flipped).movedim(0, dim).to(inputs.dtype)


def _solve(runs: Run) -> Tensor:
    count = len(runs.shift)
    if count < 2:
        return runs.shift
    odd = _solve(runs.take(slice(1, None, 2)).after(runs.take(slice(0, count - 1, 2))))
    even = torch.cat([runs.shift[:1], runs.take(slice(2, None, 2)).of(odd[: (count - 1) // 2])])
    pairs = torch.stack([even[: len(odd)], odd], 1).flatten(0, 1)
    return torch.cat([pairs, even[len(odd) :]])


def _normalised(number: Tensor) -> tuple[Tensor, Tensor]:
    size = torch.view_as_real(number.detach().resolve_conj()).abs().amax(-1)
    largest = 1000 if size.dtype == torch.float64 else 120
    exponent = size.log2().floor().nan_to_num(0, 0, 0).clamp(-largest, largest)
    return number * (-exponent).exp2(), exponent
