"""Per-sample gradients for Opacus, which is imported only by `register`.

A hook would see neither packed input's order nor the final state's gradient. So our modules record
their own calls, and deliver per-sample gradients from their tape.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradops_utils import Gradients
from gradops_utils._torch_internals import keeps_graph
from gradops_utils.privacy import calls

from ._call import Call
from ._forward import is_ours, refuse_stock_hooks
from ._recording import Recording
from ._stack import Values

if TYPE_CHECKING:
    from gradops_utils.privacy.collector import Collector

__all__ = ["register"]


def register() -> None:
    """Makes our LSTM, GRU and RNN work under Opacus. Call it before `make_private`.

    It serves both the ordinary and the ghost-clipping mode.
    """
    try:
        from gradops_utils.privacy.registry import add_self_sampling
    except ImportError as error:
        raise ImportError(
            "cudnn_rnn.opacus needs Opacus 1.6 or later: pip install opacus"
        ) from error
    add_self_sampling(is_ours, _Sampler)


class _Sampler:
    """Runs the calls of one module while its model is private. Pickles name this class."""

    collector: "Collector | None" = None
    """None only in a pickle of format 1, whose other layers have Opacus's own hooks."""

    def __init__(self, collector: "Collector", module: Any, name: str) -> None:
        self.collector, self.module, self._name = collector, module, name

    def attach(self) -> list["_Sampler"]:
        self.module._sampler = self
        return [self]

    def remove(self) -> None:
        self.module._sampler = None

    def __call__(self, module: Any, call: Call) -> tuple[Any, Any]:
        if self.collector is None:
            refuse_stock_hooks(module)
            return call.run()
        return torch.compiler.disable(self._run)(self.collector, module, call)

    def _run(self, collector: "Collector", module: Any, call: Call) -> tuple[Any, Any]:
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not (trained and collector.is_recording()):
            return call.run()
        recording = Recording(module, call)
        if recording.parameters.unused:
            calls.refuse(
                f"{recording.parameters.unused[0]} is not a weight of the recurrence in "
                f"{self._name}. Move it out of the recurrent module."
            )
        values, rows = call.stack.values, _rows(call)
        given = zip(values, rows, strict=True)
        inputs: dict[calls.Edge, calls.Rows | None] = {
            calls.edge_of(t): each for t, each in given if t is not None and t.requires_grad
        }
        record = calls.Call(self._name, trained, call.stack.batch, inputs, dict(enumerate(rows)))
        if call.plan.is_unbatched:
            record.problem = f"{self._name} was called without a batch dimension"
        sampled: Any = _Sampled
        results = sampled.apply(collector, record, recording, *values, *call.weights)
        collector.record(record, results[0].grad_fn)
        output, h, c = results
        # An RNN's tape reads its output, which the model may change in place.
        return call.give(output.clone() if module.mode.startswith("RNN") else output, h, c)


def _rows(call: Call) -> list[calls.Rows]:
    """Where the samples are in a stack's sequences, h and c, both going in and coming out."""
    if call.packed is None:
        return [calls.Rows(1)] * 3
    sizes, order = call.packed.batch_sizes, call.packed.sorted_indices
    ranks = (torch.arange(call.stack.batch, device="cpu") < sizes.unsqueeze(1)).nonzero()[:, 1]
    samples: Tensor = ranks if order is None else order[ranks]
    return [calls.Rows(0, samples), calls.Rows(1, order), calls.Rows(1, order)]


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, collector: "Collector", record: calls.Call, recording: Recording, *_: object
    ) -> tuple[Tensor | None, ...]:
        ctx.collector, ctx.record, ctx.recording = collector, record, recording
        ctx.set_materialize_grads(False)
        return tuple(recording.forward(keeps=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        collector, recording, needs = ctx.collector, ctx.recording, ctx.needs_input_grad[3:6]
        if recording is None:
            raise RuntimeError(
                "this graph's backward pass has been run. Pass retain_graph=True first."
            )
        ctx.recording = recording if keeps_graph() else None
        results = recording.backward_data(Values(*grads), needs[0])
        per_sample = collector.awaits(ctx.record)
        weights = totals = recording.backward_weight(per_sample)
        if per_sample:
            totals = [None if grad is None else grad.sum(0) for grad in weights]
            by_name, module = recording.by_parameter(weights, True), recording.module
            samples = {module.get_parameter(name): grad for name, grad in by_name.items()}
            collector.deliver(ctx.record, {p: g.mul_(collector.scale) for p, g in samples.items()})
        given = [grad if needed else None for grad, needed in zip(results, needs, strict=True)]
        return None, None, None, *given, *totals
