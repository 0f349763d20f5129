"""What a rewritten graph calls. Each takes torch's own arguments, and (N, C, H, W) tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from gradops_utils import Tensors
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.geometry import Sides, make_geometry
from gradops_utils.conv.padding import pad
from gradops_utils.ops import is_recorded

from .. import functional
from .._activations import Epilogue
from .._folding import fold_steps
from .._norm import kernels, running
from .._norm import ops as norm_ops
from .._norm import plan as norm_plan
from .._shapes import as_nchw, as_nhwc
from .._transposes import to_contiguous
from . import recompute


class Nhwc(NamedTuple):
    """A result that only our layers take, and that need not be permuted for them."""

    tensor: Tensor


Image = Tensor | Nhwc

NormSteps = Sequence[tuple[Any, ...]]
"""As `fold_steps` takes them."""


def conv2d(
    input: Image,
    weight: Tensor,
    bias: Tensor | None = None,
    *geometry: Any,
    norm: NormSteps,
    residual: Image | None,
    relu: bool,
    stays_nhwc: bool = False,
    **options: Any,
) -> Image:
    x = nhwc_of(input)
    scale, shift = fold_steps(norm, bias, accumulator_dtype(x))
    operands: Any = x, as_nhwc(weight), shift, *geometry
    options |= {
        "scale": scale,
        "residual": nhwc_of(residual),
        "activation": "relu" if relu else None,
    }
    return as_image(functional.conv2d(*operands, **options), stays_nhwc)


def converted_conv2d(
    input: Image, weight: Tensor, bias: Tensor | None, *setup: Any, **options: Any
) -> Image:
    """`conv2d` for the arguments of convgrad's op."""
    stride, padding, dilation, groups, mode, *_ = setup
    padding = Sides(padding)
    if mode != "zeros":
        geometry = make_geometry(weight.shape, stride, padding, dilation, groups, mode)
        input, padding = pad(nchw_of(input), geometry), 0
    return conv2d(input, weight, bias, stride, padding, dilation, groups, **options)


def conv_transpose2d(
    input: Image, weight: Tensor, *args: Any, stays_nhwc: bool = False, **options: Any
) -> Image:
    y = functional.conv_transpose2d(nhwc_of(input), as_nhwc(weight), *args, **options)
    return as_image(y, stays_nhwc)


def norm(
    input: Image,
    *arguments: Any,
    kind: str,
    residual: Image | None,
    epilogue: Epilogue,
    stays_nhwc: bool = False,
) -> Image:
    """Runs a `NormChain`, and offers to make its result again for the backward pass."""
    x, added = nhwc_of(input), nhwc_of(residual)
    weight, bias, mean, variance, momentum, options = norm_operands(arguments, kind)
    tensors = *_savable(x, weight, bias, added), added, mean, variance
    plan = getattr(norm_plan, kind)(tensors, *options, epilogue)
    if kind == "batch_norm":
        y, *statistics = running.batch_norm(plan, tensors, momentum)
    else:
        y, *statistics = norm_ops.norm.run(plan, *tensors)
    if plan.is_direct and is_worth_a_recipe(residual, epilogue):
        operands = *plan.cast(tensors)[:4], *([None, None] if kind == "activation" else statistics)
        recompute.offer(y, lambda *inputs: kernels.output(inputs, *plan.options), operands)
    return as_image(y, stays_nhwc)


def norm_operands(arguments: Sequence[Any], kind: str) -> tuple[Any, ...]:
    """A norm's weight, bias, mean, variance and momentum, and the options of its planner."""
    if kind == "batch_norm":
        mean, variance, weight, bias, training, momentum, eps = arguments
        return weight, bias, mean, variance, momentum, (training, eps)
    if kind == "group_norm":
        groups, weight, bias, eps = arguments
        return weight, bias, None, None, 0.0, (groups, eps)
    return None, None, None, None, 0.0, ()


def is_worth_a_recipe(residual: Image | None, epilogue: Epilogue) -> bool:
    """A norm keeps a residual only for an activation. Keeping it in place of y gains nothing."""
    return residual is None or epilogue[0] is not None


def norm_and_conv2d(
    first: tuple[Any, ...], epilogue: Epilogue, *second: Any, **options: Any
) -> Image:
    """A batch norm's arguments, and then those of the plain convolution that alone reads it."""
    between = norm(*first, kind="batch_norm", residual=None, epilogue=epilogue, stays_nhwc=True)
    return conv2d(between, *second, **options)


def cat(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = torch.cat(list(tensors), *args, **kwargs)
    recompute.offer(result, lambda *parts: torch.cat(parts, *args, **kwargs), tensors)
    return result


def nhwc_copy(input: Tensor) -> Nhwc:
    return Nhwc(as_nhwc(input).contiguous())


def _savable(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> Tensors:
    """A norm's first three operands, with copies of those that must not change under it.

    The backward pass recomputes from the weight and the bias, where torch kept the result. Torch
    would not save x if only the residual had a gradient.
    """
    if not is_recorded(x, weight, bias, residual):
        return x, weight, bias
    affine = (None if each is None else each.clone() for each in (weight, bias))
    return x if is_recorded(x, weight, bias) else x.clone(), *affine


def nhwc_of(image: Image | None) -> Any:
    return image.tensor if isinstance(image, Nhwc) else None if image is None else as_nhwc(image)


def nchw_of(image: Image) -> Tensor:
    return as_nchw(image.tensor) if isinstance(image, Nhwc) else image


def as_image(y: Tensor, stays_nhwc: bool) -> Image:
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
    return tensor if stays_channels_last else to_contiguous(tensor)


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """An identity whose backward pass makes the gradient contiguous, as a view's does."""
    return tensor.view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor
