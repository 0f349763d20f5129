"""`torch.ops.convgrad.causal_conv1d`, and its derivatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradops_utils import Context, Gradients, Kernels, Needs, Op, Operator, Options, Tensors
from gradops_utils._torch_internals import is_differentiated
from gradops_utils.arguments import check_tensor
from gradops_utils.conv.aten import Optional

from .. import _flops
from .._native import extension
from . import formulas, kernels
from .formulas import Setup


class CausalConv1d(Operator):
    """Returns the output and the final states, which have no steps unless they are wanted.

    The final states could be sliced from x outside the op, but the gradient of a slice would cost
    more passes over memory than the rest of the backward pass.
    """

    schema = (
        f"causal_conv1d(Tensor x, Tensor weight, {kernels.OPERANDS}, {kernels.SETUP}, "
        "bool wants_states) -> (Tensor, Tensor)"
    )
    records = (Setup,)
    parameters = 1, 2

    @staticmethod
    def bind(x: Tensor, weight: Tensor, *rest: Any) -> Kernels:
        *_, setup, wants_states = rest
        check_tensor(weight, "weight", ("D", "W"))
        span = _final_steps(weight, setup, wants_states)

        def forward(x: Tensor, weight: Tensor, bias: Any, states: Any, seq_idx: Any) -> Tensors:
            y = kernels.output(x, weight, bias, states, seq_idx, *setup)
            if span == 0:
                return y, x.new_empty(x.shape[0], x.shape[1], 0)
            return y, formulas.final_states(x, states, seq_idx, span)

        return Kernels(forward, CausalConv1d.backward)

    @staticmethod
    def fake(x: Tensor, weight: Tensor, *rest: Any) -> Tensors:
        *_, setup, wants_states = rest
        final = x.new_empty(*x.shape[:2], _final_steps(weight, setup, wants_states))
        return kernels.empty_like(x, setup.channels_last), final

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Any) -> None:
        (x, weight, bias, states, seq_idx), (setup, _) = tensors, ctx.options
        reads_x = setup.silu or needs[1]
        ctx.shape, ctx.filter = x.shape, (int(weight.shape[1]), weight.dtype)
        if states is not None and not reads_x:
            # Without any, the kernel would drop idle taps, and so add its terms in another order.
            states = states.new_zeros(()).expand_as(states)
        ctx.save_for_backward(
            x if reads_x else None,
            weight if setup.silu or needs[0] or needs[3] else None,
            bias if setup.silu else None,
            states,
            seq_idx,
        )

    @staticmethod
    def backward(
        ctx: Context, needs: Needs, saved: Tensors, grad: Optional, grad_final: Optional
    ) -> Gradients:
        (setup, _), needs = ctx.options, needs[:4]
        is_last = ctx.is_ordinary or not (
            hasattr(ctx, "had_tangents") or is_differentiated([grad, grad_final])
        )
        grads: Gradients = [None] * 4
        if grad is not None and is_last:
            results = kernels.gradients(grad, *saved, *setup, *ctx.filter, needs)
            grads = [results[k] if needs[k] else None for k in range(4)]
        elif grad is not None:
            grads = formulas.gradients(grad, saved, setup, *ctx.filter, needs)  # type: ignore[call-arg]
        if grad_final is None or grad_final.shape[2] == 0:
            return *grads, None

        (dx, dw, db, dstates), length = grads, ctx.shape[2]
        of_states, of_x = formulas.grad_of_last_steps(grad_final, saved[4], length)
        if dx is not None and is_last:
            dx[:, :, length - of_x.shape[2] :] += of_x
        elif needs[0]:
            dx = _plus(dx, formulas.in_layout(F.pad(of_x, (length - of_x.shape[2], 0)), setup))
        return dx, dw, db, _plus(dstates, of_states) if needs[3] else None, None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensors:
        (x, weight, _, _, seq_idx), (dx, _, _, dstates, _) = primals, tangents
        span, dx = _final_steps(weight, *options), torch.zeros_like(x) if dx is None else dx
        final = formulas.final_states(dx, dstates, seq_idx, span)
        return formulas.tangent(primals, tangents, options[0]), final

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Tensors:
        """The members become more samples, or with weights of their own more channels."""
        x, weight, bias, states, seq_idx = tensors
        _, batch, channels, _ = x.shape
        if weight.dim() == 2:
            ids = None if seq_idx is None else seq_idx.expand(size, *seq_idx.shape[-2:])
            x, states, ids = (t if t is None else t.flatten(0, 1) for t in (x, states, ids))
            results = op(x, weight, bias, states, ids, *options)
            return tuple(each.unflatten(0, (size, batch)) for each in results)
        if seq_idx is not None and seq_idx.dim() == 3 and size > 0:
            members = [
                op(*(t if t is None else t[k] for t in tensors), *options) for k in range(size)
            ]
            return tuple(map(torch.stack, zip(*members, strict=True)))
        x, states = (t if t is None else t.transpose(0, 1).flatten(1, 2) for t in (x, states))
        weight, bias = (t if t is None else t.flatten(0, 1) for t in (weight, bias))
        results = op(x, weight, bias, states, seq_idx if size else None, *options)
        return tuple(each.unflatten(1, (size, channels)).transpose(0, 1) for each in results)


def _final_steps(weight: Tensor, setup: Setup, wants_states: bool) -> int:
    return (weight.shape[1] - 1) * setup.dilation if wants_states else 0


def _plus(first: Optional, second: Tensor) -> Tensor:
    return second if first is None else first + second


causal_conv1d = extension.define(CausalConv1d)
_flops.register_causal()
