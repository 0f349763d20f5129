"""A fused model's norm, with any convolution that alone reads it, as one call each way.

Each kernel leaves the CPU's caches cold for Python, and a network has a hundred such layers. So
plain eager calls take one plan and one Function for the pair. All others take the layers' ops.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Gradients, Needs, Tensors
from gradops_utils import _torch_internals as internals
from gradops_utils._allocation import explain_failed_allocation
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.aten import Optional
from gradops_utils.ops import is_recorded

from .. import _kernels, _ops, _plan
from .._activations import Epilogue
from .._native import Native, define_for_cpu, extension, router
from .._shapes import as_nhwc
from .._transposes import as_weight_gradient, is_planar
from . import kernels, prologue
from . import plan as norm_plan
from .formulas import Forward, Setup

_prepare = define_for_cpu(
    "_native_prepare_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, str statistics, int groups, float momentum) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)


class Snapshot(NamedTuple):
    """Copies of what a call normalised with, from which its backward pass recomputes."""

    weight: Optional = None
    bias: Optional = None
    mean: Optional = None
    variance: Optional = None

    def operands(self, x: Tensor, residual: Optional) -> Tensors:
        return x, self.weight, self.bias, residual, self.mean, self.variance


_NO_NORM = Snapshot()


class Layer(NamedTuple):
    norm: Setup
    conv: _kernels.Setup | None = None
    engine: Native | None = None
    """Convolves the norm's result. Without one, the norm is the convolution's prologue."""


def plan(
    tensors: Tensors, kind: str, options: tuple[Any, ...], epilogue: Epilogue, *conv: Any
) -> Layer | None:
    """Returns None if the call must take the layers' ops.

    `tensors` are the norm's six, and then the convolution's weight, in torch's shape, and bias.
    `kind` names the norm's planner, which takes the `options`. `conv` is empty, or holds the
    convolution's steps and its engine.
    """
    x, _, _, residual, mean, variance, weight, bias = tensors
    if not internals.is_plain_eager(tensors) or extension.backend(x.device) != "cpu":
        return None
    # It saves x. Torch would not, if only a later step trained.
    if is_recorded(*tensors) and not is_recorded(*tensors[:3]):
        return None
    norm = getattr(norm_plan, kind)(tensors[:6], *options, epilogue)
    size = accumulator_dtype(x).itemsize
    fits = mean is None or max(mean.itemsize, variance.itemsize) <= size
    is_alike = residual is None or residual.dtype == x.dtype
    if not (fits and is_alike) or x.numel() == 0 or 0 in x.stride():
        return None
    (setup,) = norm.options
    if not conv:
        return Layer(setup)

    (steps, engine), weight = conv, as_nhwc(weight)
    second = _plan.conv2d((x, weight, bias, None, None), steps, (None, 0.0), engine, True)
    if x.itemsize < 4 or second.casts:
        return None
    problem = _kernels.problem_of(x, x.shape, weight.shape, second.options[1])
    if (
        problem.is_empty
        or router.choose_fused(["grad_input", "grad_weight"], problem, engine) != "native"
    ):
        return None
    has_prologue = prologue.pays(x, setup.activation, problem)
    return Layer(setup, second.options[1], None if has_prologue else Native(problem))


def run(layer: Layer, tensors: Tensors, momentum: float) -> tuple[Tensor, Snapshot]:
    x, weight, bias, residual, mean, variance, *conv = tensors
    (statistics, groups, _, _, _), snapshot = layer.norm, _NO_NORM
    records = is_recorded(*tensors)
    try:
        with internals.as_kernel():
            if statistics != "none":
                state = weight, bias, mean, variance
                snapshot = Snapshot(*_prepare(x, *state, statistics, groups, momentum))
            if not records:
                return _output(layer, snapshot, x, residual, *conv), snapshot
        return _function.apply(x, weight, bias, residual, *conv, layer, snapshot), snapshot
    except RuntimeError as error:
        raise explain_failed_allocation(error) from error.__cause__


def _output(
    layer: Layer, snapshot: Snapshot, x: Tensor, residual: Optional, weight: Any, bias: Optional
) -> Tensor:
    if layer.conv and not layer.engine:
        return prologue.forward(x, *snapshot, as_nhwc(weight), bias, *_options(layer))
    y = kernels.output(snapshot.operands(x, residual), layer.norm)
    return layer.engine.conv2d(y, as_nhwc(weight), bias, None, None, False) if layer.engine else y


def forward(ctx: Any, *args: Any) -> Tensor:
    x, *ctx.affine, residual, weight, bias, layer, snapshot = args
    ctx.layer, ctx.snapshot = layer, snapshot
    ctx.is_given = [each is not None for each in args[:6]]
    ctx.save_for_backward(x, None if layer.norm.activation == "none" else residual, weight)
    with internals.as_kernel():
        return _output(layer, snapshot, x, residual, weight, bias)


def backward(ctx: Any, grad: Tensor) -> Gradients:
    x, residual, weight = ctx.saved_tensors
    needs = ctx.needs_input_grad[:6]
    if torch.is_grad_enabled() or not internals.is_plain_eager((grad, x, residual, weight)):
        return *_observed_gradients(ctx, grad, x, residual, weight, needs), None, None
    if not internals.wants_every_gradient():
        needs = internals.wanted_gradients(ctx, ctx.is_given)[0]
    try:
        with internals.as_kernel():
            operands = ctx.snapshot.operands(x, residual)
            return *_gradients(ctx.layer, grad, operands, weight, needs), None, None
    except RuntimeError as error:
        raise explain_failed_allocation(error) from error.__cause__


_function = internals.single_level_function("FusedNorm", forward, backward)


def _options(layer: Any) -> tuple[Any, ...]:
    return *layer.norm[2:], *layer.conv[:4]


def _gradients(
    layer: Layer, grad: Tensor, norm: Tensors, weight: Tensor, needs: Needs
) -> Gradients:
    if layer.conv is None:
        return *kernels.gradients(grad, norm, needs, layer.norm), None, None
    planar, weight, wanted = is_planar(weight), as_nhwc(weight), (any(needs[:3]), *needs[4:])
    if layer.engine is None:
        results = prologue.backward(grad, *norm[:3], *norm[4:], weight, *_options(layer), *wanted)
    else:
        y = kernels.output(norm, layer.norm) if needs[4] else None
        results = layer.engine.conv2d_backward(grad, y, weight, None, None, (*wanted, False, False))
    dy, dw, db = results[:3]
    of_norm = kernels.gradients(dy, norm, needs, layer.norm)
    return *of_norm, as_weight_gradient(dw, planar) if needs[4] else None, db if needs[5] else None


def _observed_gradients(
    ctx: Any, grad: Any, x: Tensor, residual: Optional, weight: Optional, needs: Needs
) -> Gradients:
    """The same gradients from ops that can be observed and differentiated."""
    # These have the values of the copies, and the derivatives of the originals.
    affine = [
        copy if original is None else copy + (original - original.detach())
        for copy, original in zip(ctx.snapshot[:2], ctx.affine, strict=True)
    ]
    norm, dw, db = Forward((x, *affine, residual, *ctx.snapshot[2:]), ctx.layer.norm), None, None
    if weight is not None:
        nhwc, wanted = as_nhwc(weight), (any(needs[:3]), *needs[4:], False, False)
        saved, shapes = (norm.output(), nhwc, None, None), (x.shape, nhwc.shape)
        grad, dw, db, *_ = _ops.gradients(grad, saved, shapes, wanted, ctx.layer.conv)
        dw = None if dw is None else as_weight_gradient(dw, is_planar(weight))
    of_norm = [None] * 4 if grad is None else norm.gradients(grad, needs)
    return *of_norm, dw, db
