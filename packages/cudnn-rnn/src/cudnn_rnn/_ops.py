"""The two ops in `torch.ops.cudnn_rnn` that are differentiable, and their derivatives.

The backward op is J^T g. Its own derivatives need only J v, and the derivative of J^T g along
v, because second derivatives are symmetric. `_fallback.py` gives both, on dual numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Op, Operator, Options, Tensors
from gradops_utils import _torch_internals as internals
from gradops_utils.arguments import without_autocast

from . import _batching, _cpu, _fallback, _kernels, _passes
from ._dual import dual
from ._extension import extension as _extension
from ._kernels import both_passes, or_empty
from ._routing import resolve
from ._stack import BATCH_SIZES, LENGTHS, TENSORS, WEIGHTS, Saved, Setup, Stack, Values

_STACK = f"{TENSORS}, Tensor[] weights, str cell, bool bidirectional, str engine"
_BEFORE_STACK = 5  # The backward op's tensors: three gradients, the reserve and the output.


def recur(stack: Stack, engine: str) -> Values:
    is_private = not (internals.is_transformed() or internals.is_observed())
    output, h, c, _ = recurrence(
        *stack.arguments(engine), _batching.needs_reserve(stack), is_private
    )
    return Values(output, h, None if stack.c is None else c)


class Recurrence(Operator):
    """The output, the final h and c, and an opaque reserve. A missing one has no elements.

    A `private` reserve is seen by autograd alone. So its size may depend on the lengths, and the
    last backward pass may overwrite it.
    """

    schema = f"recurrence({_STACK}, bool keeps, bool private) -> (Tensor, Tensor, Tensor, Tensor)"
    records = (Setup,)
    bind = staticmethod(_kernels.recurrence)
    parameters = (WEIGHTS,)
    on_host = LENGTHS, BATCH_SIZES
    reads_output = True

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, ...]:
        *tensors, weights, setup, keeps, is_private = args
        stack = Stack.of((*tensors, *weights), setup)
        engine = resolve(setup.engine, stack)
        size: Any = _passes.reserve_bytes(stack, engine, is_private) if keeps else 0
        size = torch.library.get_ctx().new_dynamic_size() if size is None else size
        shapes = stack.output_shape, stack.h.shape, (0,) if stack.c is None else stack.c.shape
        return *map(stack.h.new_empty, shapes), stack.h.new_empty(size, dtype=torch.uint8)

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Tensor | None) -> None:
        (*inputs, _, _, _, _), (setup, _, _) = tensors, ctx.options
        stack = Stack.of(inputs, setup)
        engine = resolve(setup.engine, stack)
        _kernels.save(engine, _passes.reads_output(stack, engine), ctx, needs, *tensors)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, *grads: Tensor | None) -> Gradients:
        (reserve, output, *inputs), (setup, _, is_private) = saved, ctx.options
        stack, wanted = Stack.of(inputs, setup), [needs[0], *needs[WEIGHTS:]]
        given = stack.or_zeros(grads[:3])
        reserve = None if _cpu.is_stale(ctx) else reserve
        if any(grad is not None and internals.is_legacy_batched(grad) for grad in given):
            results = _fallback_gradients(stack, given, wanted, None)
        elif (
            reserve is not None
            and is_private
            and ctx.is_ordinary
            and _may_overwrite(reserve, given)
        ):
            # Should this pass fail and be tried again, the next one must not trust the reserve.
            ctx.is_spent = True
            spent = Saved(reserve, output)
            with internals.as_kernel():
                data_pass = _passes.backward_data(stack, ctx.engine, spent, given, wanted[0])
                results = both_passes(stack, data_pass, wanted, None)
        else:
            results = recurrence_backward(
                *given, reserve, output, *stack.arguments(ctx.engine), wanted, None
            )
        return _for_inputs(results, needs)

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Gradients:
        (*inputs, _, _, _, _), (setup, _, _) = primals, options
        stack = Stack.of(inputs, setup)
        return *or_empty(_tangents(_dual_stack(stack, tangents)), stack), None

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Sequence[Tensor]:
        setup, _, _ = options
        stack = Stack.of(tensors, setup)
        results = _batching.forward(lambda each: recur(each, setup.engine), size, stack)
        nothing = stack.h.new_empty(size, 0)
        return *(nothing if each is None else each for each in results), nothing.byte()


class RecurrenceBackward(Operator):
    """The gradients of the input, h, c and each weight. One that is not needed has no elements.

    `needs` flags the input and then each weight. For `sets`, see `WeightPass`.
    """

    schema = (
        "recurrence_backward(Tensor grad_output, Tensor grad_h, Tensor? grad_c, Tensor? reserve, "
        f"Tensor? output, {_STACK}, bool[] needs, SymInt? sets) -> Tensor[]"
    )
    records = (Setup,)
    bind = staticmethod(_kernels.recurrence_backward)
    parameters = (_BEFORE_STACK + WEIGHTS,)
    on_host = _BEFORE_STACK + LENGTHS, _BEFORE_STACK + BATCH_SIZES

    @staticmethod
    def fake(*args: Any) -> list[Tensor]:
        *tensors, weights, setup, needs, sets = args[_BEFORE_STACK:]
        stack = Stack.of((*tensors, *weights), setup)
        shapes: list[Any] = [None if each is None else each.shape for each in stack.values]
        shapes += [each.shape if sets is None else (sets, *each.shape) for each in stack.weights]
        pairs = zip(shapes, _computed(stack, needs), strict=True)
        return [stack.h.new_empty(shape if is_computed else (0,)) for shape, is_computed in pairs]

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Tensor | None) -> None:
        grad_output, grad_h, grad_c, _, _, *inputs = tensors
        ctx.save_for_backward(grad_output, grad_h, grad_c, *inputs)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, *grads: Tensor | None) -> Gradients:
        (grad_output, grad_h, grad_c, *inputs), (setup, computed, sets) = saved, ctx.options
        stack, own = Stack.of(inputs, setup), needs[_BEFORE_STACK:]
        input, h, c, *weights = [
            g if real else None for g, real in zip(grads, _computed(stack, computed), strict=True)
        ]
        if sets is not None:
            repeats = stack.batch // max(sets, 1)
            weights = [w if w is None else torch.cat([w] * repeats or [w]) for w in weights]
        duals = _dual_stack(stack, [input, h, c, None, None, None, *weights])

        of_given = _tangents(duals) if any(needs[:3]) else [None] * 3
        of_stack: Gradients = [None] * len(own)
        if any(own):
            given = Values._make(dual(each, None) for each in (grad_output, grad_h, grad_c))
            dual_grads = _fallback_gradients(duals, given, [own[0], *own[WEIGHTS:]], None)
            of_stack = _for_inputs(_tangents_of(dual_grads), own)
        of_given = [g if needed else None for g, needed in zip(of_given, needs[:3], strict=True)]
        return *of_given, None, None, *of_stack

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Gradients:
        (grad_output, grad_h, grad_c, _, _, *inputs), (setup, needs, sets) = primals, options
        stack = Stack.of(inputs, setup)
        given = Values._make(map(dual, (grad_output, grad_h, grad_c), tangents))
        duals = _dual_stack(stack, tangents[_BEFORE_STACK:])
        results = _fallback_gradients(duals, given, needs, sets)
        return tuple(or_empty(_tangents_of(results), stack))

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Sequence[Tensor]:
        (grad_output, grad_h, grad_c, _, _, *inputs), (setup, needs, sets) = tensors, options
        stack, given = Stack.of(inputs, setup), Values(grad_output, grad_h, grad_c)
        computed = _computed(stack, needs)

        def gradients(stack: Stack, grads: Values, sets: int | None) -> Gradients:
            results = op(*grads, None, None, *stack.arguments(setup.engine), needs, sets)
            return [g if real else None for g, real in zip(results, computed, strict=True)]

        results = _batching.backward(gradients, size, stack, given, sets)
        return [stack.h.new_empty(size, 0) if each is None else each for each in results]


def _may_overwrite(reserve: Tensor, grads: Values) -> bool:
    """Whether the data pass may overwrite the reserve, and so skip the op, which copies it."""
    is_real = not (
        _passes.has_subclass(reserve, *grads) or reserve.is_meta or internals.is_observed()
    )
    return is_real and not internals.keeps_graph()


def _fallback_gradients(stack: Stack, grads: Values, needs: Needs, sets: int | None) -> Gradients:
    with without_autocast(stack.input.device):
        return both_passes(stack, _fallback.backward_data(stack, None, grads, True), needs, sets)


def _computed(stack: Stack, needs: Needs) -> Needs:
    return [needs[0], True, stack.c is not None, *needs[1:]]


def _for_inputs(results: Tensors, needs: Needs) -> Gradients:
    input, h, c, *weights = results
    placed = input, h, c, None, None, None, *weights
    return [grad if needed else None for grad, needed in zip(placed, needs, strict=True)]


def _dual_stack(stack: Stack, tangents: Tensors) -> Stack:
    input, h, c = map(dual, stack.values, tangents)
    weights = list(map(dual, stack.weights, tangents[WEIGHTS:]))
    return stack.replace(input=input, h=h, c=c, weights=weights)


def _tangents(duals: Stack) -> Gradients:
    with without_autocast(duals.input.device):
        return _tangents_of(_fallback.results(duals))


def _tangents_of(duals: Sequence[Any]) -> Gradients:
    return [each and each.tangent for each in duals]


recurrence = _extension.define(Recurrence)
recurrence_backward = _extension.define(RecurrenceBackward)
