"""The ops in `torch.ops.nhwc_conv`, and their derivatives.

Before its ReLU, which only masks, a layer is linear in each tensor, and x, weight and scale
are the factors of one product. So the layer and its backward pass give derivatives of every order:
each is a sum of their calls, with one factor replaced.

`bias` and `scale` are in the accumulator's dtype. `padding` is top, left, bottom, right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradops_utils import (
    BuildInfo,
    Context,
    Gradients,
    Kernels,
    Needs,
    Op,
    Operator,
    Options,
    Tensors,
)
from gradops_utils._torch_internals import base_of, version_of
from gradops_utils.conv.aten import Optional
from gradops_utils.conv.derivatives import jvp_with_bias
from gradops_utils.conv.geometry import Shape

from . import _flops, _kernels
from ._kernels import ONLY_BIAS, ONLY_WEIGHT, Setup, Wanted
from ._native import NEEDS
from ._native import extension as _extension
from ._shapes import as_nhwc, channels_second
from ._staged import empty_gradients

Shapes = tuple[Shape, Shape]
"""The shapes of x and the weight."""

# The places of a layer's tensors, and of their gradients.
X, WEIGHT, BIAS, SCALE, RESIDUAL = range(5)
FACTORS = X, WEIGHT, SCALE

_SETUP = (
    "int[] stride, SymInt[] padding, int[] dilation, SymInt groups, str engine, bool pad_channels"
)


def build_info() -> BuildInfo:
    """What was built, and what of it this process loaded."""
    return _extension.build_info()


class Conv2d(Operator):
    schema = (
        "conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, bool relu, "
        f"{_SETUP}) -> Tensor"
    )
    records = (Setup,)
    is_tuned = True
    parameters = WEIGHT, BIAS, SCALE
    reads_output = True

    @staticmethod
    def bind(*args: Any) -> Kernels:
        forward, backward = _kernels.conv2d(*args)
        return Kernels(forward, partial(Conv2d.backward, kernel=backward))

    @staticmethod
    def fake(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        setup: Setup = rest[-1]
        size = setup.geometry().output_size(x.shape[1:3], weight.shape[1:3])
        return x.new_empty(x.shape[0], *size, weight.shape[0])

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Any) -> None:
        (x, weight, _, scale, _, y), (relu, _) = tensors, ctx.options
        ctx.shapes = x.shape, weight.shape
        ctx.save_for_backward(
            x if needs[WEIGHT] or needs[SCALE] else None,
            _to_save(ctx, weight if needs[X] or needs[SCALE] else None),
            scale if needs[X] or needs[WEIGHT] else None,
            y if relu else None,
        )

    @staticmethod
    def backward(
        ctx: Context,
        needs: Needs,
        saved: Tensors,
        grad: Tensor,
        kernel: Callable[..., Gradients] | None = None,
    ) -> Gradients:
        (relu, setup), (x, weight, scale, y) = ctx.options, saved
        saved = x, _saved_weight(ctx, weight), scale, y
        wanted = *needs[:RESIDUAL], needs[RESIDUAL] and relu
        if kernel is None or not any(wanted):
            grads = gradients(grad, saved, ctx.shapes, wanted, setup)
        else:
            grads = _only_needed(kernel(grad, *saved, wanted), wanted)
        return grads if relu else [*grads[:RESIDUAL], grad if needs[RESIDUAL] else None]

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensor:
        (relu, setup), y = options, primals[-1]
        return _tangent([primals[k] for k in FACTORS], y if relu else None, tangents, y, setup)

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Tensor:
        if tensors[WEIGHT].dim() == 4:
            batched = [_join_batch(t) if k in (X, RESIDUAL) else t for k, t in enumerate(tensors)]
            return op(*batched, *options).unflatten(0, tensors[X].shape[:2])
        kinds = _join_channels, _join_batch, _join_batch, _join_batch, _join_channels
        grouped = [join(tensor) for join, tensor in zip(kinds, tensors, strict=True)]
        relu, setup = options
        return _split_channels(op(*grouped, relu, _with_more_groups(setup, size)), size)


class ConvTranspose2d(Operator):
    """The input gradient of the convolution whose input has `shape`, plus a bias."""

    schema = (
        f"conv_transpose2d(Tensor x, Tensor weight, Tensor? bias, SymInt[] shape, {_SETUP}) "
        "-> Tensor"
    )
    records = (Setup,)
    is_tuned = True
    gradient_results = ("output",)
    parameters = WEIGHT, BIAS

    @staticmethod
    def bind(*args: Any) -> Kernels:
        forward, backward = _kernels.conv_transpose2d(*args)
        return Kernels(forward, partial(ConvTranspose2d.backward, kernel=backward))

    @staticmethod
    def fake(x: Tensor, weight: Tensor, bias: Optional, shape: Shape, setup: Setup) -> Tensor:
        return x.new_empty(shape)

    @staticmethod
    def save(ctx: Context, needs: Needs, x: Tensor, weight: Tensor, bias: Optional) -> None:
        ctx.save_for_backward(
            x if needs[WEIGHT] else None, _to_save(ctx, weight if needs[X] else None)
        )
        ctx.weight_shape = weight.shape

    @staticmethod
    def backward(
        ctx: Context,
        needs: Needs,
        saved: Tensors,
        grad: Tensor,
        kernel: Callable[..., Gradients] | None = None,
    ) -> Gradients:
        x, weight, (shape, setup) = saved[0], _saved_weight(ctx, saved[1]), ctx.options
        if kernel is not None:
            return kernel(grad, x, weight, needs)
        grads: list[Optional] = [None] * 3
        if needs[X]:
            grads[X] = conv2d(grad, weight, None, None, None, False, setup)
        if needs[WEIGHT]:
            shapes, operands = (shape, ctx.weight_shape), (grad, None, None, None)
            grads[WEIGHT] = gradients(x, operands, shapes, ONLY_WEIGHT, setup)[WEIGHT]
        if needs[BIAS]:
            # The bias's gradient is that of any layer with this output, such as a 1x1 one.
            shapes = shape, (shape[3], 1, 1, shape[3])
            grads[BIAS] = gradients(grad, [None] * 4, shapes, ONLY_BIAS, setup.pointwise())[BIAS]
        return grads

    jvp = staticmethod(jvp_with_bias)

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Tensor:
        (x, weight, bias), ((n, h, w, c), setup) = tensors, options
        if weight.dim() == 4:
            result = op(_join_batch(x), weight, bias, (size * n, h, w, c), setup)
            return result.unflatten(0, (size, n))
        grouped = _join_channels(x), _join_batch(weight), _join_batch(bias)
        result = op(*grouped, (n, h, w, size * c), _with_more_groups(setup, size))
        return _split_channels(result, size)


class Conv2dBackward(Operator):
    """A layer's gradients, empty where not needed. `y` is its output, if it has a ReLU."""

    schema = (
        "conv2d_backward(Tensor grad_output, Tensor? x, Tensor? weight, Tensor? scale, Tensor? y, "
        f"SymInt[] x_shape, SymInt[] weight_shape, {NEEDS}, {_SETUP}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    records = Wanted, Setup
    is_tuned = True
    bind = staticmethod(_kernels.conv2d_backward)
    parameters = 2, 3

    @staticmethod
    def fake(grad_output: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *_, x_shape, weight_shape, needs, _ = rest
        return empty_gradients(grad_output, x_shape, weight_shape, needs)

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, *grads: Optional) -> Gradients:
        grad_output, *factors, y = saved
        x_shape, weight_shape, computed, setup = ctx.options
        shapes = x_shape, weight_shape
        moves = [grad if real else None for grad, real in zip(grads, computed, strict=True)]
        wanted = needs[1], needs[2], False, needs[3], False
        second_order = _gradient_tangents(saved, [moves[k] for k in FACTORS], shapes, wanted, setup)
        return (
            _tangent(factors, y, moves, grad_output, setup) if needs[0] else None,
            *(second_order[k] for k in FACTORS),
            None,
        )

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> tuple[Tensor, ...]:
        x_shape, weight_shape, needs, setup = options
        moved, *factors, _ = tangents
        moved = torch.zeros_like(primals[0]) if moved is None else moved
        second_order = _gradient_tangents(primals, factors, (x_shape, weight_shape), needs, setup)
        return tuple(map(_sum, op(moved, *primals[1:], *options), second_order))

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> tuple[Tensor, ...]:
        grad_output, x, weight, scale, y = tensors
        (n, h, w, c), (k, *filter_shape), needs, setup = options
        is_shared = (weight is None or weight.dim() == 4) and (scale is None or scale.dim() == 1)
        if is_shared and not any(needs[WEIGHT:RESIDUAL]):
            batched = _join_batch(grad_output), _join_batch(x), weight, scale, _join_batch(y)
            grads = op(*batched, (size * n, h, w, c), (k, *filter_shape), needs, setup)
            return tuple(
                g.unflatten(0, (size, n if real else 0))
                for g, real in zip(grads, needs, strict=True)
            )

        if is_shared:
            weight, scale = (
                None if t is None else t.expand(size, *t.shape) for t in (weight, scale)
            )
        dy, x, y = map(_join_channels, (grad_output, x, y))
        shapes = (n, h, w, size * c), (size * k, *filter_shape)
        grouped = dy, x, _join_batch(weight), _join_batch(scale), y
        grads = op(*grouped, *shapes, needs, _with_more_groups(setup, size))
        return tuple(
            _split_channels(grad, size)
            if needs[place] and place in (X, RESIDUAL)
            else grad.unflatten(0, (size, grad.shape[0] // size))
            for place, grad in enumerate(grads)
        )


def _to_save(ctx: Context, weight: Optional) -> Optional:
    """Returns what to save for a weight. For an NHWC view of a Parameter, that is a placeholder.

    `ctx` keeps the Parameter itself, since the view would miss an offloader's swap of its `.data`.
    The placeholder has the view's shape, because a checkpoint compares the shapes that its two
    runs save, and may pass the second a plain tensor.
    """
    ctx.parameter, base = None, None if weight is None else base_of(weight)
    if weight is None or type(base) is not nn.Parameter or base.dim() != 4:
        return weight
    view = channels_second(weight.shape), channels_second(weight.stride()), weight.storage_offset()
    if view != (base.shape, base.stride(), base.storage_offset()):
        return weight
    ctx.parameter, ctx.version = base, version_of(base)
    return weight.new_empty(()).expand(weight.shape)


def _saved_weight(ctx: Context, saved: Tensor) -> Tensor:
    if ctx.parameter is None:
        return saved
    if version_of(ctx.parameter) != ctx.version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a weight of shape {tuple(ctx.parameter.shape)}"
        )
    return as_nhwc(ctx.parameter)


def gradients(
    grad_output: Tensor, saved: Tensors, shapes: Shapes, needs: Needs, setup: Setup
) -> list[Optional]:
    """Runs the backward op on `saved`: x, the weight, the scale and y."""
    if not any(needs):
        return [None] * 5
    return _only_needed(conv2d_backward(grad_output, *saved, *shapes, Wanted(*needs), setup), needs)


def _only_needed(grads: Gradients, needs: Needs) -> list[Optional]:
    return [grad if needed else None for grad, needed in zip(grads, needs, strict=True)]


def _tangent(factors: Tensors, y: Optional, moves: Tensors, like: Tensor, setup: Setup) -> Tensor:
    """The output's tangent, shaped `like`, from the tangents of the layer's five tensors."""
    bias, total = moves[BIAS], moves[RESIDUAL]
    for index, place in enumerate(FACTORS):
        if moves[place] is not None:
            x, weight, scale = _replaced(factors, index, moves[place])
            bias, total = None, conv2d(x, weight, bias, scale, total, False, setup)
    # The sum also copies the residual's tangent, which would otherwise be returned as it is.
    if bias is not None or total is moves[RESIDUAL]:
        total = _sum(_sum(torch.zeros_like(like), total), bias).to(like.dtype)
    return total if y is None else torch.where(y <= 0, 0, total)


def _gradient_tangents(
    operands: Tensors, moves: Tensors, shapes: Shapes, needs: Needs, setup: Setup
) -> list[Optional]:
    """The five gradients' tangents. Each factor's gradient depends on the other two factors."""
    grad_output, *factors, y = operands
    totals: list[Optional] = [None] * 5
    for index, move in enumerate(moves):
        if move is not None:
            others = [needs[k] and k in FACTORS and k != FACTORS[index] for k in range(5)]
            saved = *_replaced(factors, index, move), y
            totals = list(map(_sum, totals, gradients(grad_output, saved, shapes, others, setup)))
    return totals


def _replaced(items: Tensors, index: int, item: Tensor) -> Tensors:
    return *items[:index], item, *items[index + 1 :]


def _sum(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second


# Under vmap, tensors with their own weights are the groups of one convolution.


def _join_batch(tensor: Optional) -> Optional:
    return None if tensor is None else tensor.flatten(0, 1)


def _join_channels(features: Optional) -> Optional:
    return None if features is None else features.movedim(0, 3).flatten(3)


def _split_channels(features: Tensor, size: int) -> Tensor:
    return features.unflatten(3, (size, features.shape[3] // size)).movedim(3, 0)


def _with_more_groups(setup: Setup, size: int) -> Setup:
    if size == 0:
        raise ValueError(
            "vmap needs at least one weight or weight gradient, but the batch is empty"
        )
    return setup._replace(groups=setup.groups * size)


conv2d = _extension.define(Conv2d)
conv_transpose2d = _extension.define(ConvTranspose2d)
conv2d_backward = _extension.define(Conv2dBackward)
_flops.register()
