"""Calls a registered op: directly in plain eager mode, and otherwise through the dispatcher.

A trip through the dispatcher boxes and unboxes every argument, only to come back to Python. So it
is taken only when something could look at ops or change their meaning: a compiler, a transform, a
mode or a tensor subclass.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _torch_internals as internals
from . import routes
from ._allocation import explain_failed_allocation
from .operators import Context, Gradients, Operator, Signature
from .plans import Kernels, Plan, Tensors, cached, cast_to

__all__ = ["Op", "is_recorded"]


class _Pass(threading.local):
    is_direct = False
    """Whether this thread is in a backward rule whose tensors are known to be plain."""


_pass = _Pass()


class Op:
    """A registered op, as `Extension.define` returns it."""

    def __init__(
        self,
        overload: internals.OpOverload,
        rules: type[Operator],
        backend: Callable[[torch.device], str | None],
    ) -> None:
        self.overload, self.rules, self.signature = overload, rules, Signature(rules)
        self._is_routed = rules.bind is not None
        self._backend, self._plan = backend, cached(self._make_plan, _are_dense)
        self._on_cpu, self._on_cuda = internals.backend_kernels(overload)
        self._function = internals.single_level_function(
            rules.__name__, _forward_rule(rules), backward_rule(rules)
        )

    def __call__(self, *args: Any) -> Any:
        """Runs the op on tensors and packed options that already have the schema's types."""
        args = self.signature.unpack(args)
        if not is_dynamo_compiling() and _pass.is_direct and not self._is_routed:
            return (self._on_cuda if args[0].is_cuda else self._on_cpu)(*args)
        tensors, rest = self.signature.split(args)
        if not internals.is_plain_eager(tensors):
            return self.overload(*args)
        return self.run(self._plan(tensors, self._backend(tensors[0].device), *rest), *tensors)

    def run(self, plan: Plan, *tensors: Tensor | None) -> Any:
        """Runs the op on the tensors that the plan was made for, or on views of them."""
        if plan.casts:
            tensors = cast_to(tensors, plan.casts)
        if not plan.is_direct:
            return self.overload(
                *self.signature.unpack((*self.signature.nest(tensors), *plan.options))
            )
        kernels = plan.kernels if plan.op is self else self._bind(plan, tensors)
        try:
            is_asked = torch.is_grad_enabled() and internals.any_requires_grad(*tensors)
            if is_asked and not internals.is_below_autograd():
                inputs = _without_leaves(tensors) if plan.hides_leaves else tensors
                return self._function.apply(*inputs, (plan, tensors))
            if not self._is_routed:
                return kernels.forward(*tensors)
            with internals.as_kernel():
                return kernels.forward(*tensors)
        except RuntimeError as error:
            raise explain_failed_allocation(error) from error.__cause__

    def run_routed(self, *args: Any) -> Any:
        """The dispatcher's kernel for an op that has a `bind`."""
        tensors, rest = self.signature.split(args)
        plan = self._plan(tensors, self._backend(tensors[0].device), *rest)
        with internals.as_kernel():
            kernels = plan.kernels if plan.op is self else self._bind(plan, tensors)
            return kernels.forward(*tensors)

    def show_to_tuning(self, plan: Plan, tensors: Tensors) -> None:
        """`run` does this itself. It is for a call that takes a shortcut around the op."""
        if routes.policy and self.rules.is_tuned and routes.is_tuning():
            options, gradients = plan.options, self.rules.gradient_results
            call = (self, repr(options)), lambda *tensors: self(*tensors, *options)
            routes.policy.observe(*call, *plan.cast(tensors), gradients=gradients)

    def _make_plan(self, tensors: Tensors, backend: str | None, *rest: object) -> Plan:
        return Plan(*self.signature.pack(rest))

    def _bind(self, plan: Plan, tensors: Tensors) -> Kernels:
        if plan.op not in (None, self):
            raise RuntimeError(f"one plan was made for two ops, and the second is {self.overload}")
        self.show_to_tuning(plan, tensors)
        if self.rules.bind:
            kernels = self.rules.bind(*self.signature.nest(tensors), *plan.options)
        else:
            kernel = self._on_cuda if tensors[0].is_cuda else self._on_cpu
            rest = self.signature.unpack((*tensors, *plan.options))[len(tensors) :]
            kernels = Kernels(lambda *tensors: kernel(*tensors, *rest))
        plan.is_given = [tensor is not None for tensor in tensors]
        plan.kernels, plan.op = kernels, self
        return kernels


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd would record a call. `Op.run` spells this out, to save a frame."""
    is_asked = torch.is_grad_enabled() and internals.any_requires_grad(*tensors)
    return is_asked and not internals.is_below_autograd()


def _forward_rule(rules: type[Operator]) -> Callable[..., Any]:
    is_routed = rules.bind is not None

    def forward(ctx: Context, *args: Any) -> Any:
        plan, tensors = args[-1]
        if is_routed:
            with internals.as_kernel():
                result = plan.kernels.forward(*tensors)
        else:
            result = plan.kernels.forward(*tensors)
        if type(result) is list:
            result = tuple(result)
        if rules.reads_output:
            tensors += result if type(result) is tuple else (result,)
        ctx.plan, ctx.options, ctx.materialize_grads = plan, plan.options, False
        (plan.kernels.save or rules.save)(ctx, ctx.needs_input_grad[:-1], *tensors)
        return result

    return forward


def backward_rule(rules: type[Operator]) -> Callable[..., Gradients]:
    """The `backward` of a Function that takes the op's tensors and one more argument."""

    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        plan, needs = ctx.plan, ctx.needs_input_grad[:-1]
        stand_in = ctx.__dict__.pop("backward_once", None)  # See `privacy/supply.py`.
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (len(needs) + 1)
        # Unpacking can rerun a checkpointed forward pass, so it must happen with autograd on.
        saved = ctx.saved_tensors
        is_plain = internals.is_plain_eager((*grads, *saved))

        if is_plain and internals.wants_every_gradient():
            plan.hides_leaves = False
        elif sum(needs) > 1 and (is_plain or not torch.compiler.is_compiling()):
            needs, met_leaf = internals.wanted_gradients(ctx, plan.is_given)
            plan.hides_leaves |= met_leaf

        if is_plain and plan.is_direct and not torch.is_grad_enabled():
            ctx.is_ordinary = _pass.is_direct = True
            try:
                if plan.kernels.backward is None:
                    return *rules.backward(ctx, needs, saved, *grads), None
                with internals.as_kernel():
                    return *(stand_in or plan.kernels.backward)(ctx, needs, saved, *grads), None
            except RuntimeError as error:
                raise explain_failed_allocation(error) from error.__cause__
            finally:
                _pass.is_direct = False

        ctx.is_ordinary = not (
            getattr(ctx, "had_tangents", False) or internals.may_be_differentiated(grads)
        )
        if not ctx.is_ordinary:
            return *rules.backward(ctx, needs, saved, *grads), None
        with internals.below_autograd():  # The rule's ops then need no Function each.
            return *rules.backward(ctx, needs, saved, *grads), None

    return backward


def _without_leaves(tensors: Tensors) -> Tensors:
    """Replaces each trainable leaf with a view of it.

    Under `autograd.grad`, the engine can say that it wants a leaf's gradient only by raising, which
    costs several times a view. The originals are still what is saved, for hooks to recognise.
    """
    return [t[...] if t is not None and t.requires_grad and t.is_leaf else t for t in tensors]


def _are_dense(tensors: Tensors) -> bool:
    return all(t is None or (t.layout == torch.strided and not t.is_nested) for t in tensors)
