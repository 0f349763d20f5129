"""A batch norm and the convolution that reads it, as one call each way, on the CPU.

The convolution normalises its input as it packs it, so the norm's result never goes to memory.
"""

from typing import Any

import torch
from torch import Tensor

from gradops_utils import Gradients, Plan, Tensors, routes
from gradops_utils._torch_internals import as_kernel, is_differentiated, is_plain_eager
from gradops_utils.conv.aten import Optional
from gradops_utils.conv.problem import Problem

from .. import _kernels, _ops
from .._activations import SMOOTH
from .._native import STEPS, extension, router
from .._shapes import as_nchw, as_nhwc
from . import kernels, running
from .formulas import Forward

# A smaller input stays in the cache between the two layers.
_LEAST_BYTES = 2 << 20

_NORM = "Tensor x, Tensor? norm_weight, Tensor? norm_bias, Tensor mean, Tensor variance"


def _only_on_the_cpu(*_: object) -> Tensor:
    raise RuntimeError("only the CPU's kernels have a prologue")


_forward = extension.define_inner(
    f"_native_norm_conv2d({_NORM}, Tensor weight, Tensor? bias, {kernels.OPTIONS}, {STEPS}) "
    "-> Tensor",
    _only_on_the_cpu,
)
_backward = extension.define_inner(
    f"_native_norm_conv2d_backward(Tensor grad_output, {_NORM}, Tensor weight, {kernels.OPTIONS}, "
    f"{STEPS}, bool needs_x, bool needs_weight, bool needs_bias) -> (Tensor, Tensor, Tensor)",
    _only_on_the_cpu,
)


def suits(x: Tensor, weight: Tensor, norm: Plan, conv: Plan) -> bool:
    """Whether the pair runs as one, given each layer's plan. The weight has the literal shape."""
    if not (norm.is_direct and conv.is_direct and x.is_contiguous()) or norm.casts or conv.casts:
        return False
    if "takes_prologue" not in vars(conv):  # The plan's key has all that this reads.
        problem = _kernels.problem_of(x, x.shape, weight.shape, conv.options[1])
        vars(conv)["takes_prologue"] = _takes_prologue(problem, conv.options[1].engine)
    # A depthwise layer's halos would repeat more exponentials than the pass over memory costs.
    is_costly = weight.shape[3] == 1 and norm.options[0].activation in SMOOTH
    return vars(conv)["takes_prologue"] and not is_costly


def _takes_prologue(problem: Problem, engine: str) -> bool:
    is_large = 4 * torch.Size(problem.input).numel() >= _LEAST_BYTES and not problem.is_empty
    is_small_depthwise = problem.group_inputs == problem.group_outputs == 1 and problem.taps <= 9
    # With fewer channels the engine may put pixels in its vectors, which are slow to gather.
    fills_vectors = is_small_depthwise or min(problem.group_inputs, problem.group_outputs) >= 16
    return (
        extension.backend(problem.device) == "cpu"
        and problem.dtype == torch.float32
        and is_large
        and fills_vectors
        and not routes.is_tuning()  # Tuning must see the convolution's own calls.
        and router.choose_fused(["grad_input", "grad_weight"], problem, engine) == "native"
    )


def run(
    norm: Plan, conv: Plan, tensors: Tensors, momentum: Any, weight: Tensor, bias: Optional
) -> Tensor:
    """`tensors` are the norm's. The weight has torch's shape, so that the Parameter is saved."""
    (x, norm_weight, norm_bias, _, *statistics), (setup,) = tensors, norm.options
    with as_kernel():
        if setup.statistics == "given":
            used = [each.to(torch.float64, copy=True)[None] for each in statistics]
        else:
            used = kernels.moments(x, setup.groups, False)
            if statistics[0] is not None:
                running.update(statistics, used, x.shape[:3].numel(), momentum)
    function: Any = _NormConv2d
    return function.apply(x, norm_weight, norm_bias, weight, bias, *used, setup, conv.options[1])


class _NormConv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, norm_weight, norm_bias, weight, bias, mean, variance, ctx.norm, ctx.conv = args
        ctx.save_for_backward(x, norm_weight, norm_bias, mean, variance, weight)
        with as_kernel():
            operands = x, norm_weight, norm_bias, mean, variance, as_nhwc(weight), bias
            return _forward(*operands, *ctx.norm[2:], *ctx.conv[:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *norm, weight = ctx.saved_tensors
        tensors, needs = (*norm[:3], None, *norm[3:]), ctx.needs_input_grad
        wanted, norm_needs = (any(needs[:3]), *needs[3:5]), (*needs[:3], False)
        if is_plain_eager([grad]) and not is_differentiated([grad]):
            with as_kernel():
                options = *ctx.norm[2:], *ctx.conv[:4], *wanted
                dy, dw, db = _backward(grad, *norm, as_nhwc(weight), *options)
                of_norm = kernels.gradients(dy, tensors, norm_needs, ctx.norm)
        else:  # The two layers' own rules can be observed and differentiated.
            forward, filters = Forward(tensors, ctx.norm), as_nhwc(weight)
            saved, shapes = (forward.output(), filters, None, None), (norm[0].shape, filters.shape)
            dy, dw, db, *_ = _ops.gradients(grad, saved, shapes, (*wanted, False, False), ctx.conv)
            of_norm = forward.gradients(dy, norm_needs) if dy is not None else [None] * 3
        of_conv = as_nchw(dw) if wanted[1] else None, db if wanted[2] else None
        return *of_norm[:3], *of_conv, *[None] * 4
