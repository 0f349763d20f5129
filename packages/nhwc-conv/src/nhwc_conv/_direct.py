"""A fused model's convolution, with a frozen norm, a residual and a ReLU, as one call each way.

Each kernel leaves the CPU's caches cold for Python, and a GPU waits for it. So a plain eager call
folds its norm within one Function. All others take the layer's op, and fold in torch's ops.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Gradients, Needs, Tensors
from gradops_utils import _torch_internals as internals
from gradops_utils._allocation import explain_failed_allocation
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.aten import Kernel, Optional
from gradops_utils.conv.problem import Problem
from gradops_utils.ops import is_recorded
from gradops_utils.plans import cast_to, casts

from . import _kernels, _ops, _plan
from ._folding import Folded, fold_in_torch, fold_on_cpu
from ._native import extension
from ._shapes import as_nhwc, channels_last
from ._transposes import as_weight_gradient, is_planar


class Layer(NamedTuple):
    problem: Problem
    setup: _kernels.Setup
    relu: bool
    eps: float | None
    forward: Kernel
    backward: Callable[..., Gradients]
    fold: Callable[..., Folded]
    wide: torch.dtype
    has_planar_weight: bool

    casts: Sequence[torch.dtype | None]
    """What autocast makes of x, the weight and the residual."""


def plan(
    tensors: Tensors, steps: _plan.Steps, eps: float | None, relu: bool, engine: str
) -> Layer | None:
    """Binds the layer's kernels. Returns None if the call must take the layer's op.

    `tensors` are x, the weight in torch's shape, the residual, the bias, and a norm's weight, bias,
    mean and variance. Without those statistics `eps` is None, and that weight is a plain scale.
    """
    x, weight, residual, bias, gain, _, mean, variance = tensors
    if not internals.is_plain_eager(tensors):
        return None
    wide, channels = accumulator_dtype(x), weight.shape[0]
    vectors = [each for each in tensors[3:] if each is not None]
    if any(each.shape != (channels,) or each.itemsize > wide.itemsize for each in vectors):
        return None
    if eps is not None and internals.any_requires_grad(mean, variance):
        return None

    shift, scale = (
        None if eps is each is None else x.new_empty(channels, dtype=wide) for each in (bias, gain)
    )
    operands = x, as_nhwc(weight), shift, scale, residual
    inner = _plan.conv2d(operands, steps, ("relu" if relu else None, 0.0), engine, True)
    setup, cast = inner.options[1], inner.cast(operands)
    problem = _kernels.problem_of(cast[0], x.shape, operands[1].shape, setup)
    fold = fold_on_cpu if extension.backend(x.device) == "cpu" else fold_in_torch
    arguments: Any = *cast, relu, setup
    kernels, dtypes = _kernels.conv2d(*arguments), casts(tensors[:3], *[problem.dtype] * 3)
    return Layer(problem, setup, relu, eps, *kernels, fold, wide, is_planar(weight), dtypes)


def run(layer: Layer, tensors: Tensors) -> Tensor:
    if layer.casts:
        tensors = cast_to(tensors, layer.casts)
    try:
        if is_recorded(*tensors):
            return _function.apply(*tensors[:6], (layer, tensors))
        return _output(layer, tensors)[0]
    except RuntimeError as error:
        raise explain_failed_allocation(error) from error.__cause__


def _output(layer: Layer, tensors: Tensors) -> tuple[Tensor, Folded | None]:
    x, weight, residual, shift, scale, offset, mean, variance = tensors
    folded = None
    with internals.as_kernel():
        if mean is not None:
            folded = layer.fold(x, mean, variance, scale, offset, shift, layer.eps)
            scale, shift, _, _ = folded
        elif shift is not None and shift.dtype != layer.wide:
            shift = shift.to(layer.wide)
        return layer.forward(x, as_nhwc(weight), shift, scale, residual), folded


def forward(ctx: Any, *args: Any) -> Tensor:
    x, weight, _, ctx.bias, gain, _, (layer, tensors) = args
    y, folded = _output(layer, tensors)
    needs_x, needs_weight, _, _, needs_gain, _, _ = ctx.needs_input_grad
    ctx.layer, ctx.folded, ctx.gain = layer, folded, gain
    ctx.is_given = [each is not None for each in args[:6]]
    ctx.save_for_backward(
        x if needs_weight or needs_gain else None,
        weight if needs_x or needs_gain else None,
        gain if not folded and (needs_x or needs_weight) else None,
        y if layer.relu else None,
    )
    return y


def backward(ctx: Any, grad: Tensor) -> Gradients:
    layer, saved, needs = ctx.layer, ctx.saved_tensors, ctx.needs_input_grad[:6]
    is_plain = internals.is_plain_eager((grad, *saved))
    if is_plain and not internals.wants_every_gradient():
        needs = internals.wanted_gradients(ctx, ctx.is_given)[0]
    if torch.is_grad_enabled() or not is_plain:
        folded = ctx.folded and _differentiable(ctx.folded, ctx.gain, ctx.bias)
        return _gradients(layer, partial(_observed, layer), grad, saved, folded, needs)
    try:
        with internals.as_kernel():
            return _gradients(layer, layer.backward, grad, saved, ctx.folded, needs)
    except RuntimeError as error:
        raise explain_failed_allocation(error) from error.__cause__


_function = internals.single_level_function("FusedConv2d", forward, backward)


def _gradients(
    layer: Layer,
    kernel: Callable[..., Gradients],
    grad: Tensor,
    saved: Tensors,
    folded: Folded | None,
    needs: Needs,
) -> Gradients:
    x, weight, scale, y = saved
    needs_x, needs_weight, needs_residual, needs_bias, needs_gain, needs_offset = needs
    needs_shift = needs_bias
    if folded:
        scale, _, centred, inverse_deviation = folded
        needs_shift = needs_bias or needs_gain or needs_offset
    wanted = needs_x, needs_weight, needs_shift, needs_gain, needs_residual and layer.relu
    weight = None if weight is None else as_nhwc(weight)
    grads: Any = kernel(grad, x, weight, scale, y, wanted) if any(wanted) else [None] * 5
    dx, dw, shift_grad, gain_grad, residual_grad = grads
    if folded and needs_gain:
        gain_grad = torch.addcmul(gain_grad, shift_grad, centred) * inverse_deviation
    return (
        dx if needs_x else None,
        as_weight_gradient(dw, layer.has_planar_weight) if needs_weight else None,
        (residual_grad if layer.relu else grad) if needs_residual else None,
        (shift_grad * scale if folded else shift_grad) if needs_bias else None,
        gain_grad if needs_gain else None,
        shift_grad if needs_offset else None,
        None,
    )


def _observed(layer: Layer, grad: Tensor, *rest: Any) -> Gradients:
    """The layer's backward kernel, as an op that can be observed and differentiated."""
    *saved, wanted = rest
    shapes = channels_last(layer.problem.input), channels_last(layer.problem.weight)
    return _ops.gradients(grad, saved, shapes, wanted, layer.setup)


def _differentiable(folded: Folded, gain: Optional, bias: Optional) -> Folded:
    """The values that the forward pass used, with the derivatives that the gradients depend on."""
    scale, shift, centred, inverse_deviation = folded
    if gain is not None:
        scale = scale + (gain - gain.detach()) * inverse_deviation
    if bias is not None:
        centred = centred + (bias - bias.detach())
    return scale, shift, centred, inverse_deviation
