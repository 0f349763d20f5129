"""What a rewritten graph calls. Each takes torch's own arguments, and (N, C, H, W) tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from gradops_utils import Tensors
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.engines import Engine
from gradops_utils.conv.geometry import Ints, Padding, Sides, make_geometry
from gradops_utils.conv.padding import pad
from gradops_utils.ops import is_recorded

from .. import _direct, functional
from .._activations import Epilogue, activate
from .._folding import fold_steps
from .._norm import direct, kernels, running
from .._norm import ops as norm_ops
from .._norm import plan as norm_plan
from .._shapes import as_nchw, as_nhwc
from .._transposes import is_planar, to_contiguous
from . import recompute
from .sites import Site, Way


class Nhwc(NamedTuple):
    """A result that only our layers take, and that need not be permuted for them."""

    tensor: Tensor


Image = Tensor | Nhwc

_OPS: Any = Way.OPS, None
_RELU, _NO_ACTIVATION = ("relu", 0.0), (None, 0.0)


def conv2d(
    input: Image,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    norm: Sequence[tuple[Any, ...]],
    residual: Image | None,
    relu: bool,
    engine: Engine,
    stays_nhwc: bool = False,
    site: Site | None = None,
) -> Image:
    """Runs a `Chain`."""
    x, steps = _nhwc(input), (stride, padding, dilation, groups)
    added = None if residual is None else _nhwc(residual)
    if site and len(norm) == 1 and norm[0][0] == "norm":
        _, mean, variance, gain, offset, eps = norm[0]
        shift = bias
    else:
        gain, shift = fold_steps(norm, bias, accumulator_dtype(x)) if norm else (None, bias)
        mean = variance = offset = eps = None
    tensors = x, weight, added, shift, gain, offset, mean, variance
    way, layer = site.conv(tensors, is_grad_enabled(), steps, eps, relu).options if site else _OPS

    if way is Way.TORCH and shift is bias:
        y = torch.conv2d(_nchw(input), weight, bias, *layer)
        if mean is not None:
            y = torch.batch_norm(y, gain, offset, mean, variance, False, 0.0, eps, False)
        return _finished_on_torch(y, residual, _RELU if relu else _NO_ACTIVATION)
    if way is Way.DIRECT:
        return _result(_direct.run(layer, tensors), stays_nhwc)
    if way is Way.APART:
        image = _before_norm(input, weight, bias, steps, norm[0], residual, relu, site)
        return _result(image.tensor, stays_nhwc) if isinstance(image, Nhwc) else image

    wide = accumulator_dtype(x)
    if site and is_planar(weight):
        weight = with_contiguous_gradient(weight)
    if mean is not None:
        gain, shift = fold_steps(norm, bias, wide)
    options: Any = {"scale": gain, "residual": added, "activation": "relu" if relu else None}
    operands: Any = x, as_nhwc(weight), None if shift is None else shift.to(wide), *steps
    return _result(functional.conv2d(*operands, **options, engine=engine), stays_nhwc)


def _before_norm(
    input: Image,
    weight: Tensor,
    bias: Tensor | None,
    steps: tuple[Any, ...],
    step: tuple[Any, ...],
    residual: Image | None,
    relu: bool,
    site: Any,
) -> Image:
    """Runs a convolution, and then its frozen norm as a layer of its own."""
    common: Any = {"stays_nhwc": True, "site": site}
    plain: Any = {"norm": (), "residual": None, "relu": False, "engine": site.engine}
    sums = conv2d(input, weight, bias, *steps, **plain, **common)  # type: ignore[misc]
    # Our ReLU would keep the residual, which the model may go on to change.
    is_fused, (_, *state, eps) = relu and residual is None, step
    common |= {"kind": "batch_norm", "epilogue": _RELU if is_fused else _NO_ACTIVATION}
    y = norm(sums, *state, False, 0.0, eps, residual=residual, **common)
    if relu and not is_fused:
        (y.tensor if isinstance(y, Nhwc) else y).relu_()
    return y


def converted_conv2d(
    input: Image, weight: Tensor, bias: Tensor | None, *setup: Any, **options: Any
) -> Image:
    """`conv2d` for the arguments of convgrad's op."""
    stride, padding, dilation, groups, mode, *_ = setup
    padding = Sides(padding)
    if mode != "zeros":
        geometry = make_geometry(weight.shape, stride, padding, dilation, groups, mode)
        input, padding = pad(_nchw(input), geometry), 0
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
    site: Site | None = None,
) -> Image:
    """Runs a `NormChain`, and offers to make its result again for the backward pass."""
    x, added = _nhwc(input), None if residual is None else _nhwc(residual)
    weight = bias = mean = variance = None
    options: tuple[Any, ...] = ()
    momentum = 0.0
    if kind == "batch_norm":
        mean, variance, weight, bias, training, momentum, eps = arguments
        options = training, eps
    elif kind == "group_norm":
        groups, weight, bias, eps = arguments
        options = groups, eps
    # The norm keeps a residual only for an activation. Keeping it in place of y would gain nothing.
    offers = epilogue[0] or residual is None

    tensors: Tensors = x, weight, bias, added, mean, variance, None, None
    way, layer = _plan_norm(site, tensors, momentum, kind, options, epilogue)
    if way is Way.TORCH:
        y = _nchw(input)
        if kind == "activation":
            return activate(y, *epilogue)
        if kind == "batch_norm":
            y = torch.batch_norm(y, weight, bias, mean, variance, training, momentum, eps, False)
        else:
            y = torch.group_norm(y, groups, weight, bias, eps)
        return _finished_on_torch(y, residual, epilogue)
    if way is Way.DIRECT:
        y, snapshot = direct.run(layer, tensors, momentum)
        if offers:
            recompute.offer(
                y,
                lambda *inputs: kernels.output(snapshot.operands(*inputs), layer.norm),
                (x, added),
            )
        return _result(y, stays_nhwc)

    tensors = *_savable(x, weight, bias, added), added, mean, variance
    plan = getattr(norm_plan, kind)(tensors, *options, epilogue)
    if kind == "batch_norm":
        y, *statistics = running.batch_norm(plan, tensors, momentum)
    else:
        y, *statistics = norm_ops.norm.run(plan, *tensors)
    if plan.is_direct and offers:
        operands = *plan.cast(tensors)[:4], *([None, None] if kind == "activation" else statistics)
        recompute.offer(y, lambda *inputs: kernels.output(inputs, *plan.options), operands)
    return _result(y, stays_nhwc)


def _finished_on_torch(y: Tensor, residual: Image | None, epilogue: Epilogue) -> Tensor:
    """Adds and activates a result that is new, and that no op has saved."""
    if residual is not None:
        y = y.add_(_nchw(residual))
    return y.relu_() if epilogue[0] == "relu" else activate(y, *epilogue)


def norm_and_conv2d(
    first: tuple[Any, ...], epilogue: Epilogue, *second: Any, site: Site, **options: Any
) -> Image:
    """A batch norm's arguments, and then those of the plain convolution that alone reads it."""
    image, mean, variance, norm_weight, norm_bias, training, momentum, eps = first
    x, (weight, bias, *steps) = _nhwc(image), second
    tensors = x, norm_weight, norm_bias, None, mean, variance, weight, bias
    setup = "batch_norm", (training, eps), epilogue, tuple(steps), site.engine
    way, layer = _plan_norm(site, tensors, momentum, *setup)
    if way is Way.DIRECT:
        return _result(direct.run(layer, tensors, momentum)[0], options.get("stays_nhwc", False))
    alone: Any = {"kind": "batch_norm", "residual": None, "epilogue": epilogue, "stays_nhwc": True}
    return conv2d(norm(Nhwc(x), *first[1:], **alone, site=site), *second, **options, site=site)


def cat(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = torch.cat(list(tensors), *args, **kwargs)
    recompute.offer(result, lambda *parts: torch.cat(parts, *args, **kwargs), tensors)
    return result


def _plan_norm(site: Site | None, tensors: Tensors, momentum: object, *options: Any) -> Any:
    if site is None or type(momentum) is not float:
        return _OPS
    return site.norm(tensors, is_grad_enabled(), *options).options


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


def _nhwc(image: Image) -> Tensor:
    return image.tensor if isinstance(image, Nhwc) else as_nhwc(image)


def _nchw(image: Image) -> Tensor:
    return as_nchw(image.tensor) if isinstance(image, Nhwc) else image


def _result(y: Tensor, stays_nhwc: bool) -> Image:
    """`y` as NCHW, detached under no_grad: a view made there could not later change in place."""
    if stays_nhwc:
        return Nhwc(y)
    return as_nchw(y) if is_grad_enabled() or y.requires_grad else as_nchw(y).detach()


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
