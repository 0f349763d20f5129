"""What a rewritten graph calls. Each takes torch's own arguments, and (N, C, H, W) tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from gradops_utils import Tensors
from gradops_utils._torch_internals import any_requires_grad, is_checkpointing
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.geometry import Sides, make_geometry
from gradops_utils.conv.padding import pad

from .. import functional
from .._activations import Epilogue
from .._folding import fold_steps
from .._norm import direct, kernels, running
from .._norm import ops as norm_ops
from .._norm import plan as norm_plan
from .._shapes import as_nchw, as_nhwc
from . import recompute


class Nhwc(NamedTuple):
    """A result that only our layers take, and that need not be permuted for them."""

    tensor: Tensor


Image = Tensor | Nhwc


def conv2d(
    input: Image,
    weight: Tensor,
    bias: Tensor | None = None,
    *geometry: Any,
    norm: Sequence[tuple[Any, ...]],
    residual: Image | None,
    relu: bool,
    stays_nhwc: bool = False,
    **options: Any,
) -> Image:
    x = _nhwc(input)
    scale, shift = fold_steps(norm, bias, accumulator_dtype(x))
    operands: Any = x, as_nhwc(weight), shift, *geometry
    options |= {"scale": scale, "residual": _nhwc(residual), "activation": "relu" if relu else None}
    return _result(functional.conv2d(*operands, **options), stays_nhwc)


def converted_conv2d(
    input: Image, weight: Tensor, bias: Tensor | None, *setup: Any, **options: Any
) -> Image:
    """`conv2d` for the arguments of convgrad's op."""
    stride, padding, dilation, groups, mode, *_ = setup
    padding = Sides(padding)
    if mode != "zeros":
        geometry = make_geometry(weight.shape, stride, padding, dilation, groups, mode)
        input, padding = pad(as_nchw(_nhwc(input)), geometry), 0
    return conv2d(input, weight, bias, stride, padding, dilation, groups, **options)


def conv_transpose2d(
    input: Image, weight: Tensor, *args: Any, stays_nhwc: bool = False, **options: Any
) -> Image:
    y = functional.conv_transpose2d(_nhwc(input), as_nhwc(weight), *args, **options)
    return _result(y, stays_nhwc)


def norm(
    input: Image,
    *arguments: Any,
    kind: str,
    residual: Image | None,
    epilogue: Epilogue,
    stays_nhwc: bool = False,
) -> Image:
    """Runs a `NormChain`, and offers to make its result again for the backward pass."""
    x, residual = _nhwc(input), _nhwc(residual)
    tensors: Tensors
    if kind == "batch_norm":
        mean, variance, weight, bias, training, momentum, eps = arguments
        tensors = x, weight, bias, residual, mean, variance, None, None
        if layer := _direct_layer(tensors, momentum, training, eps, epilogue):
            y, snapshot = direct.run(layer, tensors, momentum)
            if epilogue[0] or residual is None:
                recompute.offer(
                    y,
                    lambda *inputs: kernels.output(snapshot.operands(*inputs), layer.norm),
                    (x, residual),
                )
            return _result(y, stays_nhwc)
        tensors = *_savable(x, weight, bias, residual), residual, mean, variance
        plan = norm_plan.batch_norm(tensors, training, eps, epilogue)
        y, *statistics = running.batch_norm(plan, tensors, momentum)
    elif kind == "group_norm":
        groups, weight, bias, eps = arguments
        tensors = *_savable(x, weight, bias, residual), residual, None, None
        plan = norm_plan.group_norm(tensors, groups, eps, epilogue)
        y, *statistics = norm_ops.norm.run(plan, *tensors)
    else:
        tensors = x, None, None, None, None, None
        plan = norm_plan.activation(tensors, epilogue)
        y, statistics = norm_ops.norm.run(plan, *tensors)[0], [None, None]

    # The norm keeps a residual only for an activation. Keeping it in place of y would gain nothing.
    if plan.is_direct and (epilogue[0] or residual is None):
        operands = *plan.cast(tensors)[:4], *statistics
        recompute.offer(y, lambda *inputs: kernels.output(inputs, *plan.options), operands)
    return _result(y, stays_nhwc)


def norm_and_conv2d(
    first: tuple[Any, ...], epilogue: Epilogue, *second: Any, **options: Any
) -> Image:
    """A batch norm's arguments, and then those of the plain convolution that alone reads it."""
    image, mean, variance, norm_weight, norm_bias, training, momentum, eps = first
    x, (weight, bias, *steps) = _nhwc(image), second
    tensors = x, norm_weight, norm_bias, None, mean, variance, weight, bias
    if layer := _direct_layer(
        tensors, momentum, training, eps, epilogue, tuple(steps), options["engine"]
    ):
        return _result(direct.run(layer, tensors, momentum)[0], options.get("stays_nhwc", False))
    alone: Any = {"kind": "batch_norm", "residual": None, "epilogue": epilogue, "stays_nhwc": True}
    return conv2d(norm(Nhwc(x), *first[1:], **alone), *second, **options)


def cat(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = torch.cat(list(tensors), *args, **kwargs)
    recompute.offer(result, lambda *parts: torch.cat(parts, *args, **kwargs), tensors)
    return result


def _direct_layer(tensors: Tensors, momentum: object, *options: Any) -> direct.Layer | None:
    # A checkpoint's replay must update the statistics where torch's would.
    if is_dynamo_compiling() or type(momentum) is not float or is_checkpointing():
        return None
    # It saves x. Torch would not, if only a later step trained.
    if not _trains(*tensors[:3]) and _trains(*tensors):
        return None
    return next(iter(direct.plan(tensors, *options).options), None)


def nhwc_copy(input: Tensor) -> Nhwc:
    return Nhwc(as_nhwc(input).contiguous())


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


def _savable(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> Tensors:
    """A norm's first three operands, with copies of those that must not change under it.

    The backward pass recomputes from the weight and the bias, where torch kept the result. Torch
    would not save x if only the residual had a gradient.
    """
    if not _trains(x, weight, bias, residual):
        return x, weight, bias
    affine = (None if each is None else each.clone() for each in (weight, bias))
    return x if _trains(x, weight, bias) else x.clone(), *affine


def _nhwc(image: Image | None) -> Any:
    return image.tensor if isinstance(image, Nhwc) else None if image is None else as_nhwc(image)


def _result(y: Tensor, stays_nhwc: bool) -> Image:
    """`y` as NCHW, detached under no_grad: a view made there could not later change in place."""
    if stays_nhwc:
        return Nhwc(y)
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
