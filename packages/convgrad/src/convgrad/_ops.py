"""The ops in `torch.ops.convgrad`, and their derivatives.

A convolution and its two gradients are the three faces of one trilinear form, so they give
derivatives of every order. With a bias, the input gradient is a transposed convolution.

`size` is the input's, without batch and channels. A gradient with `sets` is summed over each of
that many equal runs of the batch, and the results are joined along their first dimension: 1 gives
the ordinary gradient, and N one for each sample. `channels_last` is the layout of an op's result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils import BuildInfo, Context, Gradients, Needs, Operator
from gradops_utils.arguments import accumulator_dtype, is_channels_last
from gradops_utils.conv.derivatives import jvp_with_bias
from gradops_utils.conv.geometry import Geometry
from gradops_utils.conv.tensors import empty

from . import _dispatch, _flops
from ._groups import groups_to_sets, sets_to_groups
from ._native import extension as _extension

Saved = Sequence[Tensor]
Op = Callable[..., Tensor]

_SETUP = (
    "int[] stride, SymInt[] padding, int[] dilation, SymInt groups, str padding_mode, str engine"
)
_TAIL = f"{_SETUP}, bool channels_last"


def build_info() -> BuildInfo:
    """What was built, and what of it this process loaded."""
    return _extension.build_info()


class _Routed(Operator):
    has_kernels = False  # Its reference is `_dispatch`, which finds them.


class _Features(_Routed):
    """An op of features, a weight and perhaps a bias."""

    parameters = (1, 2)

    @staticmethod
    def save(ctx: Context, needs: Needs, features: Tensor, weight: Tensor, bias: Any) -> None:
        ctx.save_for_backward(features if needs[1] else None, weight if needs[0] else None)
        ctx.size, ctx.kernel_size = features.shape[2:], weight.shape[2:]
        ctx.layouts = is_channels_last(features), is_channels_last(weight)

    jvp = staticmethod(jvp_with_bias)

    @staticmethod
    def vmap(op: Op, size: int, tensors: Sequence[Any], options: Sequence[Any]) -> Tensor:
        features, weight, bias = tensors
        shape, features = features.shape[:2], features.flatten(0, 1)
        if weight.dim() == features.dim():
            return op(features, weight, bias, *options).unflatten(0, shape)
        if size == 0:
            raise ValueError("vmap needs at least one weight, but the batch of them is empty")
        *head, groups, padding_mode, engine, channels_last = options
        result = op(
            sets_to_groups(features, size),
            weight.flatten(0, 1),
            None if bias is None else bias.flatten(),
            *(*head, groups * size, padding_mode, engine, channels_last),
        )
        return result.unflatten(1, (size, result.shape[1] // size)).transpose(0, 1)


class Convolution(_Features):
    schema = f"convolution(Tensor input, Tensor weight, Tensor? bias, {_TAIL}) -> Tensor"
    reference = staticmethod(_dispatch.convolution)

    @staticmethod
    def fake(input: Tensor, weight: Tensor, bias: Any, *tail: Any) -> Tensor:
        size = Geometry(*tail[:5]).output_size(input.shape[2:], weight.shape[2:])
        return empty((input.shape[0], weight.shape[0], *size), input, tail[-1])

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        (input, weight), setup = saved, ctx.options[:-1]
        return (
            grad_input(grad, weight, None, ctx.size, *setup, ctx.layouts[0]) if needs[0] else None,
            grad_weight(grad, input, ctx.kernel_size, 1, *setup, ctx.layouts[1])
            if needs[1]
            else None,
            grad_bias(grad, 1, setup[-1]) if needs[2] else None,
        )


class GradInput(_Features):
    schema = (
        "grad_input(Tensor grad_output, Tensor weight, Tensor? bias, SymInt[] size, "
        f"{_TAIL}) -> Tensor"
    )
    reference = staticmethod(_dispatch.grad_input)

    @staticmethod
    def fake(grad_output: Tensor, weight: Tensor, bias: Any, size: Any, *tail: Any) -> Tensor:
        shape = grad_output.shape[0], weight.shape[1] * Geometry(*tail[:5]).groups, *size
        return empty(shape, weight, tail[-1])

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        (grad_output, weight), setup = saved, ctx.options[1:-1]
        return (
            convolution(grad, weight, None, *setup, ctx.layouts[0]) if needs[0] else None,
            grad_weight(grad_output, grad, ctx.kernel_size, 1, *setup, ctx.layouts[1])
            if needs[1]
            else None,
            grad_bias(grad, 1, setup[-1]) if needs[2] else None,
        )


class GradWeight(_Routed):
    schema = (
        "grad_weight(Tensor grad_output, Tensor input, SymInt[] kernel_size, SymInt sets, "
        f"{_TAIL}) -> Tensor"
    )
    reference = staticmethod(_dispatch.grad_weight)

    @staticmethod
    def fake(grad_output: Tensor, input: Tensor, kernel_size: Any, sets: int, *tail: Any) -> Tensor:
        inputs = input.shape[1] // Geometry(*tail[:5]).groups
        return empty((sets * grad_output.shape[1], inputs, *kernel_size), input, tail[-1])

    @staticmethod
    def save(ctx: Context, needs: Needs, grad_output: Tensor, input: Tensor) -> None:
        ctx.save_for_backward(grad_output if needs[1] else None, input if needs[0] else None)
        ctx.shapes = grad_output.shape, input.shape
        ctx.layouts = is_channels_last(grad_output), is_channels_last(input)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        _, sets, *setup, _ = ctx.options
        return _apply_each_set(ctx, needs, saved, grad, sets, setup)

    @staticmethod
    def vmap(op: Op, size: int, tensors: Sequence[Tensor], options: Sequence[Any]) -> Tensor:
        kernel_size, sets, *setup, _ = options
        grads = op(*(t.flatten(0, 1) for t in tensors), kernel_size, size * sets, *setup, False)
        return grads.unflatten(0, (size, sets * tensors[0].shape[2]))


class GradWeightNorm(_Routed):
    """For each sample, in the accumulator's dtype. Its derivatives do build every gradient."""

    schema = (
        f"grad_weight_norm(Tensor grad_output, Tensor input, SymInt[] kernel_size, {_SETUP}) "
        "-> Tensor"
    )
    reference = staticmethod(_dispatch.grad_weight_norm)

    @staticmethod
    def fake(grad_output: Tensor, input: Tensor, *_: Any) -> Tensor:
        return input.new_empty(input.shape[0], dtype=accumulator_dtype(input))

    @staticmethod
    def save(ctx: Context, needs: Needs, grad_output: Tensor, input: Tensor) -> None:
        GradWeight.save(ctx, (True, True), grad_output, input)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        wide = [tensor.to(grad.dtype) for tensor in saved]
        weights = _unit_gradients(wide, ctx.options) * grad.view(-1, *[1] * wide[0].dim())
        batch, outputs, *rest = weights.shape
        weights = weights.reshape(batch * outputs, *rest)
        grads = _apply_each_set(ctx, needs, wide, weights, batch, ctx.options[1:])
        return [None if grad is None else grad.to(saved[0].dtype) for grad in grads]

    @staticmethod
    def jvp(
        op: Op, primals: Sequence[Tensor], tangents: Sequence[Any], options: Sequence[Any]
    ) -> Tensor:
        dtype = accumulator_dtype(primals[0])
        primals = [tensor.to(dtype) for tensor in primals]
        tangents = [None if tensor is None else tensor.to(dtype) for tensor in tangents]
        moved = Operator.jvp(per_sample_grad_weight, primals, tangents, options)
        return (_unit_gradients(primals, options) * moved).sum([*range(1, moved.dim())])


class GradBias(_Routed):
    schema = "grad_bias(Tensor grad_output, SymInt sets, str engine) -> Tensor"
    reference = staticmethod(_dispatch.grad_bias)

    @staticmethod
    def fake(grad_output: Tensor, sets: int, engine: str) -> Tensor:
        return grad_output.new_empty(sets * grad_output.shape[1])

    @staticmethod
    def save(ctx: Context, needs: Needs, grad_output: Tensor) -> None:
        ctx.shape = grad_output.shape

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Saved, grad: Tensor) -> Gradients:
        (batch, channels, *size), sets = ctx.shape, ctx.options[0]
        by_set = grad.reshape(sets, 1, channels, *[1] * len(size))
        return (by_set.expand(sets, batch // max(sets, 1), channels, *size).reshape(ctx.shape),)

    @staticmethod
    def vmap(op: Op, size: int, tensors: Sequence[Tensor], options: Sequence[Any]) -> Tensor:
        (grad_output,), (sets, engine) = tensors, options
        grads = op(grad_output.flatten(0, 1), size * sets, engine)
        return grads.unflatten(0, (size, sets * grad_output.shape[2]))


def per_sample_grad_weight(
    grad_output: Tensor, input: Tensor, kernel_size: Sequence[int], *setup: Any
) -> Tensor:
    grads = grad_weight(grad_output, input, kernel_size, input.shape[0], *setup, False)
    return grads.reshape(*grad_output.shape[:2], *grads.shape[1:])


def _unit_gradients(tensors: Sequence[Tensor], options: Sequence[Any]) -> Tensor:
    """Each sample's gradient over its norm. A zero gradient stays zero, as under torch's norm."""
    grads = per_sample_grad_weight(tensors[0], tensors[1], *options)
    norms = grad_weight_norm(*tensors, *options).view(-1, *[1] * (grads.dim() - 1))
    # An infinite norm would hide in the zeros that it gives.
    return grads / norms.masked_fill(norms == 0, 1).masked_fill(norms.isinf(), torch.nan)


def _apply_each_set(
    ctx: Context, needs: Needs, saved: Saved, weights: Tensor, sets: int, setup: Sequence[Any]
) -> Gradients:
    """The gradients of grad_output and input, given that of each set's weight gradient."""
    (grad_output, input), (*steps, groups, padding_mode, engine) = saved, setup
    if sets == 0:
        return [weights.new_zeros(shape) for shape in ctx.shapes]

    def apply(op: Op, features: Tensor, *size: Any, channels_last: bool) -> Tensor:
        tail = *steps, groups * sets, padding_mode, engine, channels_last
        if sets == 1:
            return op(features, weights, None, *size, *tail)
        return groups_to_sets(op(sets_to_groups(features, sets), weights, None, *size, *tail), sets)

    return (
        apply(convolution, input, channels_last=ctx.layouts[0]) if needs[0] else None,
        apply(grad_input, grad_output, ctx.shapes[1][2:], channels_last=ctx.layouts[1])
        if needs[1]
        else None,
    )


convolution = _extension.define(Convolution)
grad_input = _extension.define(GradInput)
grad_weight = _extension.define(GradWeight)
grad_weight_norm = _extension.define(GradWeightNorm)
grad_bias = _extension.define(GradBias)
_flops.register()
