"""Per-sample gradients for Opacus, which is imported only by `register`.

Its hooks would see neither keywords, packed input nor the final state's gradient. So it is made to
pass our modules by, and they hand it per-sample gradients from their own tape.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gradops_utils._torch_internals import is_last_backward_pass
from gradops_utils.arguments import accumulator_dtype

from ._call import Call
from ._recording import Recording
from ._stack import Values
from .modules import Recurrent

__all__ = ["register"]


@cache
def register() -> None:
    """Makes our LSTM, GRU and RNN work under Opacus. Call it before `make_private`.

    It serves both the ordinary and the ghost-clipping mode.
    """
    try:
        from opacus.grad_sample.grad_sample_module import GradSampleHooks
    except ImportError as error:
        raise ImportError(
            "cudnn_rnn.opacus needs Opacus 1.6 or later: pip install opacus"
        ) from error
    stock_iterate, stock_add = GradSampleHooks.iterate_submodules, GradSampleHooks.add_hooks

    def iterate_submodules(hooks: Any, module: nn.Module) -> Iterator[nn.Module]:
        return iter(()) if isinstance(module, Recurrent) else stock_iterate(hooks, module)

    def add_hooks(hooks: Any, **options: Any) -> None:
        stock_add(hooks, **options)
        # Opacus takes a layer that it does not know through `vmap`, with all that is in it.
        unknown = [
            m for m in hooks.iterate_submodules(hooks._module) if type(m) not in hooks.GRAD_SAMPLERS
        ]
        covered = {inner for layer in unknown for inner in layer.modules()}
        ours = [m for m in hooks._module.modules() if isinstance(m, Recurrent)]
        hooked = {p for m in hooks.iterate_submodules(hooks._module) for p in m.parameters(False)}
        if _is_ghost(hooks) and any(p in hooked for m in ours for p in m.parameters()):
            raise NotImplementedError(
                "ghost clipping cannot tie a recurrent weight to another layer"
            )
        for module in ours:
            reduction = options.get("loss_reduction", "mean")
            module._sampler = _Sampler(hooks, module, reduction, is_replayed=module in covered)
            hooks.autograd_grad_sample_hooks.append(module._sampler)

    GradSampleHooks.iterate_submodules, GradSampleHooks.add_hooks = iterate_submodules, add_hooks


def _is_ghost(hooks: Any) -> bool:
    return hasattr(hooks, "NORM_SAMPLERS")


class _Sampler:
    """Does for one module what Opacus's two hooks do, and is removed like them."""

    def __init__(
        self, hooks: Any, module: Recurrent, loss_reduction: str, is_replayed: bool
    ) -> None:
        if loss_reduction not in ("mean", "sum"):
            raise ValueError(f"loss_reduction must be 'mean' or 'sum', but is {loss_reduction!r}")
        self.hooks, self.module, self._is_mean = hooks, module, loss_reduction == "mean"
        self._is_replayed = is_replayed

    def remove(self) -> None:
        self.module._sampler = None

    def __call__(self, module: Recurrent, call: Call) -> tuple[Any, Any]:
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not (
            trained and module.training and torch.is_grad_enabled() and self.hooks.hooks_enabled
        ):
            return call.run()
        if self._is_replayed:
            if call.dropout or any(each is not None for each in call.stack.schedule):
                raise NotImplementedError(
                    "Opacus replays a module that has Parameters of its own, and would lose this "
                    "one's lengths, resets, packing or dropout. Move those Parameters into a "
                    "layer, such as a learned initial state into an nn.Embedding."
                )
            return call.run()
        recording = Recording(module, call)
        if recording.parameters.unused:
            raise NotImplementedError(
                f"{recording.parameters.unused[0]} is not a weight of the recurrence, and would "
                "get no per-sample gradient. Move it out of the recurrent module."
            )
        sampled: Any = _Sampled
        results = sampled.apply(self, recording, *call.stack.values, *call.weights)
        for parameter in trained:
            parameter._forward_counter += 1  # type: ignore[attr-defined]
        return call.give(Values(*results))

    def deliver(self, grads: dict[str, Tensor]) -> None:
        from opacus.grad_sample.grad_sample_module import promote_current_grad_sample

        for name, grad in grads.items():
            parameter: Any = self.module.get_parameter(name)
            grad = grad.mul_(len(grad)) if self._is_mean else grad
            # A module may be called more than once on a batch.
            if hasattr(parameter, "_current_grad_sample"):
                parameter._current_grad_sample += grad
            else:
                parameter._current_grad_sample = grad
            parameter._forward_counter -= 1
            if parameter._forward_counter == 0:
                promote_current_grad_sample(parameter)
                self._finish(parameter)

    def _finish(self, parameter: Any) -> None:
        samples = parameter.grad_sample
        if _is_ghost(self.hooks):
            # A norm rounded down to 16 bits would clip too little.
            rows, wide = samples.flatten(1), accumulator_dtype(samples)
            parameter._norm_sample, parameter.grad_sample = rows.norm(dim=1, dtype=wide), None
        elif isinstance(samples, list) and not self.hooks.grad_accumulation_allowed:
            raise ValueError(
                "Poisson sampling is not compatible with grad accumulation: step the optimiser "
                "after each backward pass, or use Opacus's BatchMemoryManager"
            )


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sampler: _Sampler, recording: Recording, *tensors: Any) -> Any:
        ctx.sampler, ctx.recording = sampler, recording
        ctx.set_materialize_grads(False)
        return tuple(recording.forward(keeps=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        recording, needs = ctx.recording, ctx.needs_input_grad[2:5]
        if recording is None:
            raise RuntimeError(
                "this graph's backward pass has been run. Pass retain_graph=True first."
            )
        ctx.recording = None if is_last_backward_pass() else recording
        results = recording.backward_data(Values(*grads), needs[0])
        # The ghost mode turns its hooks off for a second pass, which wants the plain gradients.
        per_sample = ctx.sampler.hooks.hooks_enabled
        weights = totals = recording.backward_weight(per_sample)
        if per_sample:
            totals = [None if grad is None else grad.sum(0) for grad in weights]
            ctx.sampler.deliver(recording.by_parameter(weights, True))
        return (
            None,
            None,
            *(g if needed else None for g, needed in zip(results, needs, strict=True)),
            *totals,
        )
