"""A call that was run outside autograd, with all that its two backward passes need."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradops_utils._torch_internals import version_of

from . import _dispatch
from ._call import Call
from ._checks import check_steps
from ._dispatch import Segment
from ._stack import Kept, Stack, Values, WeightPass


class Recording:
    def __init__(self, module: nn.Module, call: Call) -> None:
        self.call, self._module = call, module
        self._segments: list[Segment] = []
        self._weight_pass: WeightPass | None = None
        self._mask: Tensor | None = None

    @torch.no_grad()
    def forward(self, keeps: bool) -> Values:
        call, stack = self.call, self.call.stack
        if stack.input.is_complex():
            raise TypeError(f"input must be real for a staged backward, but is {stack.input.dtype}")
        check_steps(stack)
        results = call.in_segments(lambda part: self._recur(part, keeps), self._drop)

        output = self._segments[-1].kept.output if keeps else None  # type: ignore[union-attr]
        tensors = *stack[:6], output
        names = "the input", "hx", "hx", "lengths", "batch_sizes", "resets", "the output"
        self._watched = [
            (n, t, version_of(t)) for n, t in zip(names, tensors, strict=True) if t is not None
        ]
        self._parameters = dict(self._module.named_parameters())
        self._marks = _marks(self._parameters)
        return results

    def _recur(self, stack: Stack, keeps: bool) -> Values:
        stack = stack.map(Tensor.detach)
        results, reserve = _dispatch.forward(stack, self.call.engine, keeps)
        output = (
            results.sequences.detach() if _dispatch.reads_output(stack, self.call.engine) else None
        )
        self._segments += [Segment(stack, Kept(reserve, output), self._mask)] if keeps else []
        return results

    def _drop(self, sequences: Tensor, probability: float) -> Tensor:
        """It draws what dropout of the sequences themselves would."""
        self._mask = F.dropout(torch.ones_like(sequences), probability)
        return sequences * self._mask

    @torch.no_grad()
    def backward_data(self, grads: Values, needs_input: bool = True) -> Values:
        """A second time, it runs the forward pass again, with the same dropout masks."""
        self._check_unchanged()
        stack, self._weight_pass = self.call.stack, None
        if self.call.engine == "cudnn":
            # Its per-sample gradients start from these again, and the caller may reuse them.
            grads = Values._make(None if grad is None else grad.clone() for grad in grads)
        results, self._weight_pass = _dispatch.backward_segments(
            stack, self.call.engine, self._segments, stack.or_zeros(grads), needs_input
        )
        return results

    def backward_weight(self, per_sample: bool) -> list[Any]:
        """Of the call's weights, before any autocast, or None for those that are frozen."""
        if self._weight_pass is None:
            raise RuntimeError("backward_weight needs backward_data to have run on the tape first")
        self._check_unchanged()
        weights, sets = self.call.weights, self.call.stack.batch if per_sample else None
        with torch.no_grad():
            grads = self._weight_pass([weight.requires_grad for weight in weights], sets)
        grads = [g if g is None else g.to(w.dtype) for g, w in zip(grads, weights, strict=True)]
        return [self.call.unsorted(g, 0) if per_sample and g is not None else g for g in grads]

    def by_parameter(self, grads: list[Any], per_sample: bool) -> dict[str, Tensor]:
        """From the weights' gradients to the Parameters', through any ties and parametrizations."""
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        names = {parameter: name for name, parameter in trained.items()}
        pairs = [pair for pair in zip(self.call.weights, grads, strict=True) if pair[1] is not None]
        terms = [(names[weight], grad) for weight, grad in pairs if weight in names]
        if derived := [pair for pair in pairs if pair[0] not in names]:
            terms += _pull_back(derived, trained, per_sample)

        totals: dict[str, Tensor] = {}
        for name, grad in terms:
            totals[name] = totals[name] + grad if name in totals else grad
        leading = (self.call.stack.batch,) if per_sample else ()
        return {
            name: totals[name]
            if name in totals
            else parameter.new_zeros(*leading, *parameter.shape)
            for name, parameter in trained.items()
        }

    def _check_unchanged(self) -> None:
        marks = _marks(dict(self._module.named_parameters()))
        changed = [name for name in marks | self._marks if marks.get(name) != self._marks.get(name)]
        changed += [
            name for name, tensor, version in self._watched if version_of(tensor) != version
        ]
        if changed:
            raise RuntimeError(
                f"{changed[0]} has changed since the tape's forward pass. Run both backward passes "
                "before changing it."
            )


def _marks(parameters: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: (id(p), p.data_ptr(), version_of(p)) for name, p in parameters.items()}


def _pull_back(
    pairs: list[tuple[Tensor, Tensor]], parameters: Mapping[str, Tensor], per_sample: bool
) -> list[tuple[str, Tensor]]:
    weights, grads = zip(*pairs, strict=True)

    def pull(grads: Any) -> tuple[Any, ...]:
        return torch.autograd.grad(
            weights, list(parameters.values()), grads, True, allow_unused=True
        )

    if not per_sample:
        results = list(pull(grads))
    elif samples := [pull(sample) for sample in zip(*grads, strict=True)]:
        results = [
            None if each[0] is None else torch.stack(each) for each in zip(*samples, strict=True)
        ]
    else:
        return []
    return [pair for pair in zip(parameters, results, strict=True) if pair[1] is not None]
