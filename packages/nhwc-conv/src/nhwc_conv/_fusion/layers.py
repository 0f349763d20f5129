"""What a rewritten graph calls. Each takes torch's own arguments, and (N, C, H, W) tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from gradops_utils import Tensors
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.engines import Engine
from gradops_utils.conv.geometry import Ints, Padding, Sides, make_geometry
from gradops_utils.conv.padding import pad

from .. import _direct, functional
from .._activations import Epilogue, activate
from .._direct import is_recorded
from .._folding import fold_steps
from .._norm import direct, kernels, running
from .._norm import ops as norm_ops
from .._norm import plan as norm_plan
from .._shapes import as_nchw, as_nhwc
from . import recompute
from .sites import Site
from .transposes import to_contiguous


class Nhwc(NamedTuple):
    """A result that only our layers take, and that need not be permuted for them."""

    tensor: Tensor


Image = Tensor | Nhwc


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
    x, added, steps = _nhwc(input), _nhwc(residual), (stride, padding, dilation, groups)
    if site and len(norm) == 1 and norm[0][0] == "norm":
        _, mean, variance, gain, offset, eps = norm[0]
        tensors = x, weight, added, bias, gain, offset, mean, variance
        if (plan := site.conv(tensors, steps, eps, relu, engine)).options:
            if plan.options[0].keeps_norm_apart and is_recorded(gain):
                y = _before_norm(input, weight, bias, steps, norm[0], residual, relu, site)
            else:
                y = _direct.run(plan, tensors)
            return _result(y, stays_nhwc)

    scale, shift = fold_steps(norm, bias, accumulator_dtype(x)) if norm else (None, bias)
    tensors = x, weight, added, shift, scale, None, None, None
    if site and (plan := site.conv(tensors, steps, None, relu, engine)).options:
        if norm or (torch_steps := plan.options[0].torch_steps) is None:
            return _result(_direct.run(plan, tensors), stays_nhwc)
        y = torch.conv2d(_nchw(input), weight, bias, *torch_steps)
        y = y if residual is None else y.add_(_nchw(residual))
        y = y.relu_() if relu else y
        return Nhwc(as_nhwc(y)) if stays_nhwc else y
    shift = None if shift is None else shift.to(accumulator_dtype(x))
    options: Any = {"scale": scale, "residual": added, "activation": "relu" if relu else None}
    y = functional.conv2d(x, as_nhwc(weight), shift, *steps, **options, engine=engine)
    return _result(y, stays_nhwc)


def _before_norm(
    input: Image,
    weight: Tensor,
    bias: Tensor | None,
    steps: tuple[Any, ...],
    step: tuple[Any, ...],
    residual: Image | None,
    relu: bool,
    site: Site,
) -> Tensor:
    """Runs a convolution, and then its frozen norm as a layer of its own."""
    common: Any = {"stays_nhwc": True, "site": site}
    plain: Any = {"norm": (), "residual": None, "relu": False, "engine": site.engine}
    sums = conv2d(input, weight, bias, *steps, **plain, **common)
    # Our ReLU would keep the residual, which the model may go on to change.
    is_fused, (_, *state, eps) = relu and residual is None, step
    common |= {"kind": "batch_norm", "epilogue": ("relu" if is_fused else None, 0.0)}
    y = _nhwc(norm(sums, *state, False, 0.0, eps, residual=residual, **common))
    return y.relu_() if relu and not is_fused else y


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
    x, residual = _nhwc(input), _nhwc(residual)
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

    tensors: Tensors = x, weight, bias, residual, mean, variance, None, None
    if layer := _direct_layer(site, tensors, momentum, kind, options, epilogue):
        if kind == "activation" and _is_faster_on_torch(x, epilogue, site):
            return _result(activate(x, *epilogue), stays_nhwc)
        y, snapshot = direct.run(layer, tensors, momentum)
        if offers:
            recompute.offer(
                y,
                lambda *inputs: kernels.output(snapshot.operands(*inputs), layer.norm),
                (x, residual),
            )
        return _result(y, stays_nhwc)

    tensors = *_savable(x, weight, bias, residual), residual, mean, variance
    plan = getattr(norm_plan, kind)(tensors, *options, epilogue)
    if kind == "batch_norm":
        y, *statistics = running.batch_norm(plan, tensors, momentum)
    else:
        y, *statistics = norm_ops.norm.run(plan, *tensors)
    if plan.is_direct and offers:
        operands = *plan.cast(tensors)[:4], *([None, None] if kind == "activation" else statistics)
        recompute.offer(y, lambda *inputs: kernels.output(inputs, *plan.options), operands)
    return _result(y, stays_nhwc)


def _is_faster_on_torch(x: Tensor, epilogue: Epilogue, site: Any) -> bool:
    """Alone, an activation gains only memory. A float64 GELU of ours is not vectorised."""
    is_slow = epilogue[0] == "gelu" and x.dtype == torch.float64
    return site.engine == "auto" and (x.numel() <= 2**17 or is_slow)


def norm_and_conv2d(
    first: tuple[Any, ...], epilogue: Epilogue, *second: Any, site: Site, **options: Any
) -> Image:
    """A batch norm's arguments, and then those of the plain convolution that alone reads it."""
    image, mean, variance, norm_weight, norm_bias, training, momentum, eps = first
    x, (weight, bias, *steps) = _nhwc(image), second
    tensors = x, norm_weight, norm_bias, None, mean, variance, weight, bias
    setup = "batch_norm", (training, eps), epilogue, tuple(steps), site.engine
    if layer := _direct_layer(site, tensors, momentum, *setup):
        return _result(direct.run(layer, tensors, momentum)[0], options.get("stays_nhwc", False))
    alone: Any = {"kind": "batch_norm", "residual": None, "epilogue": epilogue, "stays_nhwc": True}
    return conv2d(norm(Nhwc(x), *first[1:], **alone, site=site), *second, **options, site=site)


def cat(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = torch.cat(list(tensors), *args, **kwargs)
    recompute.offer(result, lambda *parts: torch.cat(parts, *args, **kwargs), tensors)
    return result


def _direct_layer(
    site: Site | None, tensors: Tensors, momentum: object, *options: Any
) -> direct.Layer | None:
    if site is None or type(momentum) is not float:
        return None
    # It saves x. Torch would not, if only a later step trained.
    if not tensors[0].requires_grad and not is_recorded(*tensors[:3]) and is_recorded(*tensors):
        return None
    plan = site.norm(tensors, *options)
    return plan.options[0] if plan.options else None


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


def _nhwc(image: Image | None) -> Any:
    return image.tensor if isinstance(image, Nhwc) else None if image is None else as_nhwc(image)


def _nchw(image: Image) -> Tensor:
    return as_nchw(image.tensor) if isinstance(image, Nhwc) else image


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
    return tensor if stays_channels_last else to_contiguous(tensor)


def with_contiguous_gradient(tensor: Tensor) -> Tensor:
    """An identity whose backward pass makes the gradient contiguous, as a view's does."""
    return tensor.view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor
