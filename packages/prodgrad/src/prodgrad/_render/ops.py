"""`torch.ops.prodgrad.render`, and its derivatives.

It takes (rows, samples, channels) values. Offsets cut each row into rays, and otherwise a row is
one. With deltas, the alphas are densities.
"""

from typing import Any

from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Op, Operator, Options, Tensors
from gradops_utils._torch_internals import is_differentiated
from gradops_utils.operators import InnerOperator

from .. import _batching
from .._ops import extension
from .formulas import Optional, Rays


class Render(Operator):
    """Returns each ray's accumulated values and opacity, and each sample's weight."""

    schema = (
        "render(Tensor values, Tensor alphas, Tensor? deltas, Tensor? offsets)"
        " -> (Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def fake(values: Tensor, alphas: Tensor, _: Optional, offsets: Optional) -> Tensors:
        rays = alphas.shape[0], 1 if offsets is None else offsets.shape[0] - 1
        return tuple(map(alphas.new_empty, [(*rays, values.shape[2]), rays, alphas.shape]))

    @staticmethod
    def fallback(*tensors: Any) -> Tensors:
        return Rays(*tensors).results()

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        values, *others = tensors
        ctx.save_for_backward(values if needs[1] or needs[2] else None, *others)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, *grads: Optional) -> Gradients:
        values, alphas, deltas, offsets = saved
        wanted = needs[0] and grads[0] is not None, *needs[1:3]
        if not any(wanted):
            return [None] * 4
        if not ctx.is_ordinary and (hasattr(ctx, "had_tangents") or is_differentiated(grads)):
            return *Rays(*saved).gradients(grads, wanted), None
        results = render_backward(alphas, deltas, values, offsets, *grads, *wanted)
        return *(
            each if is_wanted else None for each, is_wanted in zip(results, wanted, strict=True)
        ), None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensors:
        return Rays(*primals).tangents(tangents[:3])

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Tensors:
        *samples, offsets = tensors
        if _batching.needs_loop(offsets, size):
            return _batching.loop(op, size, tensors, options)
        offsets = _batching.shared_offsets(offsets)
        results = op(*(t if t is None else t.flatten(0, 1) for t in samples), offsets)
        return tuple(each.unflatten(0, samples[0].shape[:2]) for each in results)


class RenderBackward(InnerOperator):
    """The gradients of the values, the alphas and the deltas. Unwanted ones are empty."""

    schema = (
        "_render_backward(Tensor alphas, Tensor? deltas, Tensor? values, Tensor? offsets, "
        "Tensor? grad_accumulated, Tensor? grad_opacity, Tensor? grad_weights, "
        "bool needs_values, bool needs_alphas, bool needs_deltas) -> (Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def fake(alphas: Tensor, *rest: Any) -> Tensors:
        of_colours, needs = rest[3], rest[6:]
        shapes = (*alphas.shape, of_colours.shape[2] if needs[0] else 0), alphas.shape, alphas.shape
        return tuple(
            alphas.new_empty(shape if is_needed else 0)
            for shape, is_needed in zip(shapes, needs, strict=True)
        )

    @staticmethod
    def fallback(
        alphas: Tensor, deltas: Optional, values: Optional, offsets: Optional, *rest: Any
    ) -> Tensors:
        grads = Rays(values, alphas, deltas, offsets).gradients(rest[:3], rest[3:])
        return tuple(alphas.new_empty(0) if each is None else each for each in grads)


render = extension.define(Render)
render_backward = extension.define(RenderBackward)
