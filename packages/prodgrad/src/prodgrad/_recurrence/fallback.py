"""Both ops in plain torch and in extended range, for devices without kernels. O(n), but slow."""

import math

import torch
from torch import Tensor

from .._extended import Sum, factor, fieldwise, weight
from .._fallback import check_offset_values, solve
from .._scan import wide_dtype
from . import sequential
from .steps import Setup, Steps

Optional = Tensor | None


class Recurrence:
    def __init__(self, like: Tensor, gates: Optional, offsets: Optional, setup: Setup) -> None:
        if offsets is not None:
            check_offset_values(offsets, like.shape[setup.dim])
        self._setup, self._dtype = setup, wide_dtype(like)
        self._steps = Steps(like, offsets, setup.dim, setup.reverse)
        self._backwards = Steps(like, offsets, setup.dim, not setup.reverse)
        if gates is None:
            gates = like.new_full((), setup.gate, dtype=self._dtype)
        self._gates = self._covered(gates.expand_as(like))

    def states(self, inputs: Tensor, initial: Optional) -> Sum:
        return _solve(self._steps, self._gates, self._covered(inputs), self._starts(initial))

    def previous_states(self, inputs: Tensor, initial: Optional) -> Sum:
        states = fieldwise(self._steps.before, self.states(inputs, initial))
        return states + weight(self._starts(initial), 0)

    def adjoints(self, grad_output: Tensor) -> Sum:
        gates = self._steps.after(self._gates)
        return _solve(self._backwards, gates, self._covered(grad_output), self._starts(None))

    def initial_gradient(self, adjoints: Sum) -> Tensor:
        return self._steps.first((factor(self._gates, ()) * adjoints).read())

    def _starts(self, initial: Optional) -> Tensor:
        zeros = torch.zeros_like(self._gates)
        return zeros if initial is None else self._steps.before(zeros, initial.to(self._dtype))

    def _covered(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype).where(self._steps.is_covered, 0)


def _solve(steps: Steps, gates: Tensor, inputs: Tensor, starts: Tensor) -> Sum:
    gates, inputs, starts = map(steps.to_lines, (gates, inputs, starts))
    restarts, factors = steps.restarts(), factor(gates, ())
    # A zero in every field is an empty sum, which lets nothing through.
    scale = fieldwise(lambda field: field.where(~restarts[:, None], 0), factors)
    states = solve(scale, weight(inputs, 0) + factors * weight(starts, 0), len(inputs))
    mantissas, exponents = states.mantissa, states.exponent
    grows = sequential.grows(gates, restarts)
    mantissas[:, grows], exponents[:, grows] = sequential.scan(
        gates[:, grows], inputs[:, grows], starts[:, grows], restarts
    )
    # From here on a state is one number, however many terms it had.
    states = Sum(mantissas, exponents, (mantissas * math.inf).masked_fill_(mantissas == 0, 0))
    return fieldwise(steps.from_lines, states)
