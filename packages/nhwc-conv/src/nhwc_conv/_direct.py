"""A fused model's convolution, with a frozen norm, a residual and a ReLU, as one call each way.

Each kernel leaves the CPU's caches cold for Python, and a GPU waits for it. So a plain eager call
folds its norm within one Function. All others take the layer's op, and fold in torch's ops.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Gradients, Needs, Plan, Tensors, routes
from gradops_utils import _torch_internals as internals
from gradops_utils._allocation import explain_failed_allocation
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv import aten
from gradops_utils.conv.aten import Kernel, Optional
from gradops_utils.conv.problem import Problem
from gradops_utils.conv.tensors import dense_strides

from . import _kernels, _ops, _plan
from ._folding import Folded, fold_in_torch, fold_on_cpu
from ._native import extension, router
from ._shapes import as_nchw, as_nhwc, channels_last


class Layer(NamedTuple):
    forward: Kernel
    backward: Callable[..., Gradients]
    fold: Callable[..., Folded]
    eps: float | None
    wide: torch.dtype
    relu: bool
    setup: _kernels.Setup

    torch_steps: _plan.Steps | None
    """The options of `torch.conv2d`, if that and torch's add and ReLU would do the same work."""

    keeps_norm_apart: bool
    """Whether a norm whose weight trains costs less as a layer of its own."""


def plan(tensors: Tensors, steps: _plan.Steps, eps: float | None, relu: bool, engine: str) -> Plan:
    """Its one option is a `Layer`. It has none if the call must take the layer's op.

    `tensors` are x, the weight in torch's shape, the residual, the bias, and a norm's weight, bias,
    mean and variance. Without those statistics `eps` is None, and that weight is a plain scale.
    """
    x, weight, residual, bias, gain, _, mean, variance = tensors
    if not internals.is_plain_eager(tensors) or routes.is_tuning():  # Tuning must see the op.
        return Plan()
    wide, channels = accumulator_dtype(x), weight.shape[0]
    vectors = [each for each in tensors[3:] if each is not None]
    if any(each.shape != (channels,) or each.itemsize > wide.itemsize for each in vectors):
        return Plan()
    if eps is not None and internals.any_requires_grad(mean, variance):
        return Plan()

    shift, scale = (
        None if eps is each is None else x.new_empty(channels, dtype=wide) for each in (bias, gain)
    )
    operands = x, as_nhwc(weight), shift, scale, residual
    inner = _plan.conv2d(operands, steps, ("relu" if relu else None, 0.0), engine, True)
    (_, setup), cast = inner.options, inner.cast(operands)
    kernels = _kernels.conv2d(*cast, relu, setup)
    problem = _kernels.problem_of(cast[0], x.shape, operands[1].shape, setup)

    is_auto, is_on_cpu = engine == "auto", extension.backend(x.device) == "cpu"
    layer = Layer(
        *kernels,
        fold_on_cpu if is_on_cpu else fold_in_torch,
        eps,
        wide,
        relu,
        setup,
        _torch_steps(problem, operands, relu) if is_auto and scale is None else None,
        is_auto and is_on_cpu and eps is not None and _outweighs_its_output(problem, relu),
    )
    return Plan(layer, casts=inner.casts and (*inner.casts[:2], inner.casts[4]))


def _torch_steps(problem: Problem, operands: Tensors, relu: bool) -> _plan.Steps | None:
    """Torch is faster if ATen convolves both ways, and our epilogue would save no pass."""
    x, weight, bias, _, residual = operands
    steps = _kernels.epilogue_steps(False, bias is not None, residual is not None, relu)
    engines = {
        router.choose_fused(["output"], problem._replace(epilogue=steps), "auto"),
        _backward_engine(problem, False, relu),
    }
    # oneDNN adds the bias itself, and a ReLU in place is one pass, like our epilogue.
    is_level = extension.backend(x.device) == "cpu" and residual is None
    if problem.is_empty or engines != {"staged" if is_level else "aten"}:
        return None
    # Torch would copy other operands slowly, and can misread the strides of a dimension of size 1.
    is_laid_out = weight.is_contiguous() and as_nchw(x).stride() == dense_strides(
        problem.input, True
    )
    if not (is_laid_out and min(*problem.input[1:], *problem.output[1:]) > 1):
        return None
    stride, padding, dilation, groups, _ = problem.geometry
    return (stride, padding[:2], dilation, groups) if aten.takes_as_given(problem) else None


def _outweighs_its_output(problem: Problem, relu: bool) -> bool:
    """A folded scale's gradient takes passes over the weight, and a norm's over the output.

    Our kernels make one such pass, and a layer in stages several.
    """
    weights, outputs = math.prod(problem.weight), math.prod(problem.output)
    if _backward_engine(problem, True, relu) == "staged":
        return outputs <= 4 * weights
    return weights >= 2**19 and 4 * outputs <= weights


def _backward_engine(problem: Problem, has_scale: bool, relu: bool) -> str:
    steps = _kernels.epilogue_steps(has_scale, False, False, relu)
    results: Any = "grad_input", "grad_weight"
    return router.choose_fused(results, problem._replace(epilogue=steps), "auto")


def is_recorded(*tensors: Optional) -> bool:
    is_asked = torch.is_grad_enabled() and internals.any_requires_grad(*tensors)
    return is_asked and not internals.is_below_autograd()


def run(plan: Plan, tensors: Tensors) -> Tensor:
    (layer,) = plan.options
    if plan.casts:
        tensors = plan.cast(tensors)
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
    ctx.layer, ctx.folded, ctx.gain, ctx.shapes = layer, folded, gain, (x.shape, weight.shape)
    ctx.is_given = [each is not None for each in args[:6]]
    ctx.save_for_backward(
        x if needs_weight or needs_gain else None,
        weight if needs_x or needs_gain else None,
        gain if not folded and (needs_x or needs_weight) else None,
        y if layer.relu else None,
    )
    return y


def backward(ctx: Any, grad: Tensor) -> Gradients:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:6]
    is_plain = internals.is_plain_eager((grad, *saved))
    if is_plain and not internals.wants_every_gradient():
        needs = internals.wanted_gradients(ctx, ctx.is_given)[0]
    if torch.is_grad_enabled() or not is_plain:
        folded = ctx.folded and _differentiable(ctx.folded, ctx.gain, ctx.bias)
        return _gradients(partial(_observed, ctx), grad, saved, folded, ctx.layer.relu, needs)
    try:
        with internals.as_kernel():
            return _gradients(ctx.layer.backward, grad, saved, ctx.folded, ctx.layer.relu, needs)
    except RuntimeError as error:
        raise explain_failed_allocation(error) from error.__cause__


_function = internals.single_level_function("FusedConv2d", forward, backward)


def _gradients(
    kernel: Callable[..., Gradients],
    grad: Tensor,
    saved: Tensors,
    folded: Folded | None,
    relu: bool,
    needs: Needs,
) -> Gradients:
    x, weight, scale, y = saved
    needs_x, needs_weight, needs_residual, needs_bias, needs_gain, needs_offset = needs
    needs_shift = needs_bias
    if folded:
        scale, _, centred, inverse_deviation = folded
        needs_shift = needs_bias or needs_gain or needs_offset
    wanted = needs_x, needs_weight, needs_shift, needs_gain, needs_residual and relu
    weight = None if weight is None else as_nhwc(weight)
    grads: Any = kernel(grad, x, weight, scale, y, wanted) if any(wanted) else [None] * 5
    dx, dw, shift_grad, gain_grad, residual_grad = grads
    if folded and needs_gain:
        gain_grad = torch.addcmul(gain_grad, shift_grad, centred) * inverse_deviation
    return (
        dx if needs_x else None,
        as_nchw(dw) if needs_weight else None,
        (residual_grad if relu else grad) if needs_residual else None,
        (shift_grad * scale if folded else shift_grad) if needs_bias else None,
        gain_grad if needs_gain else None,
        shift_grad if needs_offset else None,
        None,
    )


def _observed(ctx: Any, grad: Tensor, *rest: Any) -> Gradients:
    """The layer's backward kernel, as an op that can be observed and differentiated."""
    *saved, wanted = rest
    shapes = ctx.shapes[0], channels_last(ctx.shapes[1])
    return _ops.gradients(grad, saved, shapes, wanted, ctx.layer.setup)


def _differentiable(folded: Folded, gain: Optional, bias: Optional) -> Folded:
    """The values that the forward pass used, with the derivatives that the gradients depend on."""
    scale, shift, centred, inverse_deviation = folded
    if gain is not None:
        scale = scale + (gain - gain.detach()) * inverse_deviation
    if bias is not None:
        centred = centred + (bias - bias.detach())
    return scale, shift, centred, inverse_deviation
