"""Both ops in plain torch and in extended range, for devices without kernels. O(n), but slow."""

import torch
from torch import Tensor

from .._extended import Number, factor, fieldwise, weight
from .._fallback import check_offset_values, solve
from .steps import Setup, Steps, wide_dtype

Optional = Tensor | None


class Recurrence:
    def __init__(self, like: Tensor, gates: Optional, offsets: Optional, setup: Setup) -> None:
        if offsets is not None:
            check_offset_values(offsets, like.shape[setup.dim])
        self._setup, self._dtype = setup, wide_dtype(like)
        self.steps = Steps(like, offsets, setup.dim, setup.reverse)
        if gates is None:
            gates = like.new_full((), setup.gate, dtype=self._dtype)
        self.gates = factor(self._covered(gates.expand_as(like)), ())

    def states(self, inputs: Tensor, initial: Optional) -> Number:
        shift = weight(self._covered(inputs), 0)
        if initial is not None:
            shift = shift + self.gates * self._start(initial, inputs)
        # A zero in every field is an empty sum, which lets nothing through.
        scale = fieldwise(lambda field: field.where(~self.steps.is_first, 0), self.gates)
        return self._solve(scale, shift, self._setup.reverse)

    def previous_states(self, inputs: Tensor, initial: Optional) -> Number:
        states = fieldwise(self.steps.before, self.states(inputs, initial))
        return states if initial is None else states + self._start(initial, inputs)

    def adjoints(self, grad_output: Tensor) -> Number:
        scale, shift = fieldwise(self.steps.after, self.gates), self._covered(grad_output)
        return self._solve(scale, weight(shift, 0), not self._setup.reverse)

    def _start(self, initial: Tensor, like: Tensor) -> Number:
        return weight(self.steps.before(torch.zeros_like(like), initial).to(self._dtype), 0)

    def _covered(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype).where(self.steps.is_covered, 0)

    def _solve(self, scale: Number, shift: Number, reverse: bool) -> Number:
        dim, flipped = self._setup.dim, [0] * reverse
        scale, shift = (
            fieldwise(lambda t: t.movedim(dim, 0).flip(flipped), n) for n in (scale, shift)
        )
        states = solve(scale, shift, len(shift.mantissa))
        return fieldwise(lambda t: t.flip(flipped).movedim(0, dim), states)
