"""What a rewritten graph calls. Each takes torch's own arguments, and (N, C, H, W) tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.geometry import Sides, make_geometry
from gradops_utils.conv.padding import pad

from .. import functional
from .._activations import Epilogue
from .._folding import fold_steps
from .._norm import kernels, running
from .._norm import plan as norm_plan
from .._norm.ops import norm as norm_op
from .._shapes import as_nchw, as_nhwc
from . import recompute


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *geometry: Any,
    norm: Sequence[tuple[Any, ...]],
    residual: Tensor | None,
    relu: bool,
    **options: Any,
) -> Tensor:
    scale, shift = fold_steps(norm, bias, accumulator_dtype(input))
    operands: Any = as_nhwc(input), as_nhwc(weight), shift, *geometry
    options["residual"] = _nhwc_or_none(residual)
    y = functional.conv2d(*operands, scale=scale, activation="relu" if relu else None, **options)
    return _result(y)


def converted_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, *setup: Any, **options: Any
) -> Tensor:
    """`conv2d` for the arguments of convgrad's op."""
    stride, padding, dilation, groups, mode, *_ = setup
    padding = Sides(padding)
    if mode != "zeros":
        geometry = make_geometry(weight.shape, stride, padding, dilation, groups, mode)
        input, padding = pad(input, geometry), 0
    return conv2d(input, weight, bias, stride, padding, dilation, groups, **options)


def conv_transpose2d(input: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    return _result(functional.conv_transpose2d(as_nhwc(input), as_nhwc(weight), *args, **options))


def batch_norm(
    input: Tensor, *arguments: Any, residual: Tensor | None, epilogue: Epilogue
) -> Tensor:
    mean, variance, weight, bias, training, momentum, eps = arguments
    tensors = as_nhwc(input), weight, bias, _nhwc_or_none(residual), mean, variance
    plan = norm_plan.batch_norm(tensors, training, eps, epilogue)
    return _recomputable(plan, tensors, *running.batch_norm(plan, tensors, momentum))


def group_norm(
    input: Tensor, *arguments: Any, residual: Tensor | None, epilogue: Epilogue
) -> Tensor:
    groups, weight, bias, eps = arguments
    tensors = as_nhwc(input), weight, bias, _nhwc_or_none(residual), None, None
    plan = norm_plan.group_norm(tensors, groups, eps, epilogue)
    return _recomputable(plan, tensors, *norm_op.run(plan, *tensors))


def activation(input: Tensor, *, residual: None, epilogue: Epilogue) -> Tensor:
    tensors = as_nhwc(input), None, None, None, None, None
    plan = norm_plan.activation(tensors, epilogue)
    return _recomputable(plan, tensors, norm_op.run(plan, *tensors)[0], None, None)


def _recomputable(plan: Plan, tensors: Tensors, y: Tensor, *statistics: Tensor | None) -> Tensor:
    (setup,), has_residual = plan.options, tensors[3] is not None
    # The norm keeps a residual only for an activation. Keeping it in place of y would gain nothing.
    if plan.is_direct and (setup.activation != "none" or not has_residual):
        operands = *plan.cast(tensors)[:4], *statistics
        recompute.offer(y, lambda *inputs: kernels.output(inputs, setup), operands)
    return _result(y)


def _nhwc_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_nhwc(tensor)


def _result(y: Tensor) -> Tensor:
    """`y` as NCHW, detached under no_grad: a view made there could not later change in place."""
    return as_nchw(y) if torch.is_grad_enabled() or y.requires_grad else as_nchw(y).detach()


def checkpointed(
    body: GraphModule, is_state: Sequence[bool], *inputs: object, **options: Any
) -> object:
    """Checkpoints `body`, passing Parameters and buffers by closure so they are not saved."""
    state = {k: inputs[k] for k in range(len(inputs)) if is_state[k]}

    def run(*others: object) -> object:
        rest = iter(others)
        return body.forward(*(state[k] if k in state else next(rest) for k in range(len(is_state))))

    return checkpoint(run, *(each for k, each in enumerate(inputs) if k not in state), **options)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) < tensor.stride(2)


def restored(tensor: Tensor, stays_channels_last: bool) -> Tensor:
    """Restores the contiguous format's exact strides, which later ops read even at size 1."""
    return tensor if stays_channels_last else tensor.clone(memory_format=torch.contiguous_format)


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """An identity whose backward pass makes the gradient contiguous, as a view's does."""
    return tensor.view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor
