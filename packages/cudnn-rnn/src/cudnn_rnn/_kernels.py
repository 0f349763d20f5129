"""Binds each op to an engine, and checks its arguments, since anyone can call `torch.ops`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Kernels, Needs, Tensors

from . import _cpu, _passes
from ._checks import check_gradients, check_like, check_stack, check_steps
from ._routing import engine_for, report_what_is_missing, resolve
from ._stack import Saved, Setup, Stack, Values, WeightPass


def recurrence(*args: Any) -> Kernels:
    *tensors, weights, setup, keeps, is_private = args
    stack = Stack.of((*tensors, *weights), setup)
    check_stack(stack)
    engine = _resolve(setup, stack)
    own_save = partial(save, engine, _passes.reads_output(stack, engine))
    is_unscheduled = all(each is None for each in stack.schedule)
    if engine_for(engine, stack) is _cpu and stack.layers == 1 and is_unscheduled:
        return Kernels(*_cpu.bind(stack, keeps), own_save)

    def forward(*tensors: Tensor | None) -> tuple[Tensor, ...]:
        stack = Stack.of(tensors, setup)
        check_steps(stack)
        results, reserve = _passes.forward(stack, engine, keeps, is_private)
        return *or_empty(results, stack), reserve

    return Kernels(forward, None, own_save)


def save(engine: str, reads_output: bool, ctx: Context, needs: Needs, *tensors: Any) -> None:
    *inputs, output, _, _, reserve = tensors
    ctx.engine, ctx.is_spent, ctx.output_version = engine, False, None
    if not reads_output:
        output = None
    elif engine != "cudnn" and not ctx.plan.is_direct:
        output = output.clone()
    elif engine != "cudnn":
        # As in torch, the output may be changed in place, and then the forward pass is run again.
        # Autograd gets an alias that it cannot see change. We keep the version counter alone.
        ctx.output_version, output = output.detach(), output.data
        ctx.output_version.data = output.new_empty(0)
    ctx.save_for_backward(reserve, output, *inputs)


def recurrence_backward(*args: Any) -> Kernels:
    grad_output, grad_h, grad_c, reserve, output, *tensors, weights, setup, needs, sets = args
    stack = Stack.of((*tensors, *weights), setup)
    check_stack(stack)
    check_gradients(stack, Values(grad_output, grad_h, grad_c), needs, sets)
    if reserve is not None and (reserve.dtype, reserve.dim()) != (torch.uint8, 1):
        raise TypeError("reserve must be the one that the forward pass gave")
    if output is not None:
        check_like(output, "output", stack.output_shape, stack.input)

    # Only the native engines sum by `sets`, and they cannot read cuDNN's reserve.
    engine = _resolve(setup, stack) if sets is None else "native"
    has_reserve = reserve is not None and (sets is None or setup.engine == "native")
    has_all = has_reserve and (output is not None or not _passes.reads_output(stack, engine))

    def forward(*tensors: Any) -> list[Tensor]:
        grad_output, grad_h, grad_c, reserve, output, *inputs = tensors
        stack, grads = Stack.of(inputs, setup), Values(grad_output, grad_h, grad_c)
        check_steps(stack)
        saved = Saved(reserve.clone(), output) if has_all else None
        data_pass = _passes.backward_data(stack, engine, saved, grads, needs[0])
        results = or_empty(both_passes(stack, data_pass, needs, sets), stack)
        values, weights = results[:3], results[3:]
        if engine == "cudnn":  # Its weights' gradients share a buffer, as no op's results may.
            weights = [grad.clone() for grad in weights]
        return [result.contiguous() for result in (*values, *weights)]

    return Kernels(forward)


def both_passes(
    stack: Stack, data_pass: tuple[Values, WeightPass], needs: Needs, sets: int | None
) -> Gradients:
    """The gradients of the input, h, c and each weight, from what `backward_data` returned."""
    (grad_input, *states), weight_pass = data_pass
    weights = [None if g is None else g.to(stack.input.dtype) for g in weight_pass(needs[1:], sets)]
    return [grad_input if needs[0] else None, *states, *weights]


def or_empty(results: Tensors, stack: Stack) -> Sequence[Tensor]:
    return [stack.h.new_empty(0) if each is None else each for each in results]


def _resolve(setup: Setup, stack: Stack) -> str:
    report_what_is_missing(setup.engine, stack.input.device)
    return resolve(setup.engine, stack)
