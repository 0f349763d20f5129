"""`torch.ops.prodgrad.recurrence`, its gradient, and the derivatives of both.

Every tensor has the rank of `inputs`. `gates` may have size 1 in any dimension, and `initial` has
one step for each segment. A derivative of either op is a sum of calls of the two.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Op, Operator, Options, Tensors

from .. import _batching
from .._ops import extension
from .._scan import wide_dtype
from .fallback import Optional, Recurrence
from .steps import Setup, Steps, times

_OPTIONAL = "Tensor? gates, Tensor? initial, Tensor? offsets"
_SETUP = "float gate, int dim, bool reverse"


class Wanted(NamedTuple):
    needs_inputs: bool
    needs_gates: bool
    needs_initial: bool


def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Any:
    offsets, (setup, *rest) = tensors[-1], options
    if _batching.needs_loop(offsets, size):
        return _batching.loop(op, size, tensors, options)
    offsets = _batching.shared_offsets(offsets)
    results = op(*tensors[:-1], offsets, setup._replace(dim=setup.dim + 1), *rest)
    if not rest:
        return results
    pairs = zip(results, rest[0], strict=True)
    return tuple(each if is_wanted else each.new_empty(size, 0) for each, is_wanted in pairs)


class Scan(Operator):
    schema = f"recurrence(Tensor inputs, {_OPTIONAL}, {_SETUP}) -> Tensor"
    records = (Setup,)
    vmap = staticmethod(vmap)

    @staticmethod
    def fake(inputs: Tensor, *_: object) -> Tensor:
        return torch.empty_like(inputs)

    @staticmethod
    def fallback(
        inputs: Tensor, gates: Optional, initial: Optional, offsets: Optional, setup: Setup
    ) -> Tensor:
        states = Recurrence(inputs, gates, offsets, setup).states(inputs, initial)
        return torch.empty_like(inputs).copy_(states.read())

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        inputs, gates, initial, offsets = tensors
        ctx.save_for_backward(
            inputs if needs[1] else None, gates, initial if needs[1] else None, offsets
        )

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
        return *_gradients(grad, *saved, *ctx.options, Wanted(*needs[:3])), None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensor:
        return _Linearised(primals, tangents, *options).tangent().to(primals[0].dtype)


class ScanBackward(Operator):
    """The gradients of the inputs, the gates and the initial state. Unwanted ones are empty."""

    schema = (
        f"recurrence_backward(Tensor grad_output, Tensor? inputs, {_OPTIONAL}, {_SETUP}, "
        "bool needs_inputs, bool needs_gates, bool needs_initial) -> (Tensor, Tensor, Tensor)"
    )
    records = Setup, Wanted
    vmap = staticmethod(vmap)

    @staticmethod
    def fake(grad: Tensor, inputs: Optional, gates: Any, *rest: Any) -> Tensors:
        _, offsets, setup, wanted = rest
        shape = list(grad.shape)
        shape[setup.dim] = 1 if offsets is None else offsets.shape[0] - 1
        return (
            torch.empty_like(grad if inputs is None else inputs)
            if wanted[0]
            else grad.new_empty(0),
            torch.empty_like(gates) if wanted[1] else grad.new_empty(0),
            grad.new_empty(shape if wanted[2] else 0),
        )

    @staticmethod
    def fallback(grad: Tensor, inputs: Any, gates: Any, initial: Optional, *rest: Any) -> Tensors:
        offsets, setup, wanted = rest
        if wanted.needs_gates and (inputs is None or gates is None):
            raise RuntimeError("the gradient of gates needs inputs and gates")
        results = ScanBackward.fake(grad, inputs, gates, initial, *rest)
        recurrence = Recurrence(grad, gates, offsets, setup)
        adjoints = recurrence.adjoints(grad)
        if wanted.needs_inputs:
            results[0].copy_(adjoints.read())
        if wanted.needs_gates:
            terms = adjoints * recurrence.previous_states(inputs, initial)
            results[1].copy_(terms.read().sum_to_size(gates.shape))
        if wanted.needs_initial:
            results[2].copy_(recurrence.initial_gradient(adjoints))
        return results

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, *grads: Optional) -> Gradients:
        # The op is a gradient, so its Jacobian is symmetric: `grads` serve as directions.
        (grad, *primals), (setup, had) = saved, ctx.options
        directions = [each if is_real else None for each, is_real in zip(grads, had, strict=True)]
        if all(each is None for each in directions):
            return [None] * 5
        moved = _Linearised(primals, directions, setup, grad)
        others = moved.gradient_tangents(grad, None, Wanted(*needs[1:4]))
        pairs = zip([moved.tangent() if needs[0] else None, *others], saved, strict=False)
        return *(each if each is None else each.to(like.dtype) for each, like in pairs), None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensors:
        (grad, *others), (setup, wanted) = primals, options
        moved = _Linearised(others, tangents[1:], setup, grad)
        pairs = zip(
            ScanBackward.fake(*primals, *options),
            moved.gradient_tangents(grad, tangents[0], wanted),
            strict=True,
        )
        return tuple(
            torch.zeros_like(like) if each is None else each.to(like.dtype) for like, each in pairs
        )


def _gradients(*args: Any) -> list[Optional]:
    """Runs the backward op, and gives None for what is not wanted."""
    pairs = zip(recurrence_backward(*args), args[-1], strict=True)
    return [each if is_wanted else None for each, is_wanted in pairs]


class _Linearised:
    """The recurrence as its inputs, gates and initial state move in some directions.

    The states then move by the same recurrence, of the inputs' direction plus the gates' times the
    previous states. The adjoints do so too, backwards.
    """

    def __init__(
        self, primals: Tensors, directions: Tensors, setup: Setup, like: Optional = None
    ) -> None:
        like = primals[0] if like is None else like
        self._dtype, self._offsets, self._setup = wide_dtype(like), primals[3], setup
        self._steps = Steps(like, self._offsets, setup.dim, setup.reverse)
        self._inputs, self._gates, self._initial = map(self._widened, primals[:3])
        of_inputs, self._of_gates, self._of_initial = map(self._widened, directions[:3])
        terms = [] if of_inputs is None else [of_inputs]
        if self._of_gates is not None and self._inputs is not None:
            states = recurrence(self._inputs, self._gates, self._initial, self._offsets, setup)
            terms.append(times(self._of_gates, self._steps.before(states, self._initial)))
        self._moves_states = bool(terms) or self._of_initial is not None
        self._forcing = _total(terms) if terms else torch.zeros_like(like, dtype=self._dtype)

    def tangent(self) -> Tensor:
        return recurrence(self._forcing, self._gates, self._of_initial, self._offsets, self._setup)

    def gradient_tangents(self, grad: Tensor, of_grad: Optional, wanted: Wanted) -> Gradients:
        grad, parts = self._widened(grad), list[Gradients]()
        upstream = [] if of_grad is None else [self._widened(of_grad)]
        if self._of_gates is not None:
            adjoints = self._gradients(grad, None, None, Wanted(True, False, False))[0]
            carried = times(self._of_gates, adjoints)
            upstream.append(self._steps.after(carried))
            parts.append([None, None, self._steps.first(carried) if wanted.needs_initial else None])
        if upstream and any(wanted):
            parts.append(self._gradients(_total(upstream), self._inputs, self._initial, wanted))
        if wanted.needs_gates and self._moves_states:
            parts.append(
                self._gradients(grad, self._forcing, self._of_initial, Wanted(False, True, False))
            )
        terms = ([part[k] for part in parts if part[k] is not None] for k in range(3))
        return [_total(each) if each else None for each in terms]

    def _gradients(self, grad: Tensor, inputs: Optional, initial: Optional, wanted: Wanted) -> Any:
        return _gradients(grad, inputs, self._gates, initial, self._offsets, self._setup, wanted)

    def _widened(self, tensor: Optional) -> Any:
        return None if tensor is None else tensor.to(self._dtype)


def _total(terms: list[Any]) -> Tensor:
    return reduce(torch.add, terms)


recurrence = extension.define(Scan)
recurrence_backward = extension.define(ScanBackward)
