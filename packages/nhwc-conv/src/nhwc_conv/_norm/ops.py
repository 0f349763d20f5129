"""`torch.ops.nhwc_conv.norm`, and its derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from gradops_utils import Context, Gradients, Kernels, Needs, Op, Operator, Options, Tensors
from gradops_utils._torch_internals import is_differentiated
from gradops_utils.arguments import accumulator_dtype, check_same_device, check_tensor
from gradops_utils.conv.aten import Optional
from gradops_utils.operators import InnerOperator

from .._native import extension
from .._shapes import check_shape
from . import kernels
from .formulas import Forward, Setup, statistics_dtype

_SETUP = f"str statistics, SymInt groups, {kernels.OPTIONS}"


class Norm(Operator):
    """Returns y, and the (sets, groups) statistics that it used, which are not differentiable.

    Given statistics are (C,), and are copied: they may change before the backward pass.
    """

    schema = f"norm({kernels.TENSORS}, {_SETUP}) -> (Tensor, Tensor, Tensor)"
    records = (Setup,)
    reads_output = True

    @staticmethod
    def bind(x: Tensor, *rest: Any) -> Kernels:
        *_, mean, variance, setup = rest
        _check_setup(x, setup)
        _check_given(x, mean, variance, setup)
        dtype = statistics_dtype(x)
        if setup.statistics == "batch" and 0 in x.stride():
            x.new_empty(x.shape)  # If the result cannot fit, an expanded x may take years to read.

        def forward(x: Tensor, weight: Any, bias: Any, residual: Any, *given: Tensor) -> Tensors:
            if setup.statistics == "none":
                y = kernels.output((x, weight, bias, residual, None, None), setup)
                return y, *_empty_statistics(x, setup)
            if setup.statistics == "given":
                used = [x.new_empty((1, len(each)), dtype=dtype).copy_(each) for each in given]
            else:
                used = kernels.moments(x, setup.groups, setup.statistics == "sample")
            return kernels.output((x, weight, bias, residual, *used), setup), *used

        return Kernels(forward, partial(Norm.backward, kernel=kernels.gradients))

    @staticmethod
    def fake(x: Tensor, *rest: Any) -> Tensors:
        return x.new_empty(x.shape), *_empty_statistics(x, rest[-1])

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Any) -> None:
        (x, weight, bias, residual, *_, mean, variance), (setup,) = tensors, ctx.options
        if any(needs[4:]):
            raise RuntimeError("a norm cannot be differentiated by its running statistics")
        ctx.mark_non_differentiable(mean, variance)
        is_active = setup.activation != "none"
        ctx.save_for_backward(
            x if is_active or needs[1] or (needs[0] and setup.depends_on_x) else None,
            weight if is_active or needs[0] else None,
            *((bias, residual) if is_active else (None, None)),
            *((None, None) if setup.statistics == "none" else (mean, variance)),
        )

    @staticmethod
    def backward(
        ctx: Context,
        needs: Needs,
        saved: Tensors,
        grad: Optional,
        *_: Any,
        kernel: Callable[..., Gradients] | None = None,
    ) -> Gradients:
        if grad is None:
            return [None] * 6
        (x, *rest), (setup,) = saved, ctx.options
        # An x that was not saved has no bearing on the gradients that are needed.
        tensors = grad.detach() if x is None else x, *rest
        if not ctx.is_ordinary and (hasattr(ctx, "had_tangents") or is_differentiated([grad])):
            return *Forward(tensors, setup).gradients(grad, needs), None, None
        return *(kernel or _dispatched_gradients)(grad, tensors, needs, setup), None, None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensors:
        if any(each is not None for each in tangents[4:]):
            raise RuntimeError("a norm cannot be differentiated by its running statistics")
        forward = Forward((*primals[:4], *primals[-2:]), *options)
        return forward.tangent(tangents[:4]), None, None

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Tensors:
        """The members become more channels, each with groups of its own."""
        (setup,), channels = options, tensors[0].shape[-1]
        joined = [None if t is None else t.movedim(0, -2).flatten(-2) for t in tensors]
        y, *statistics = op(*joined, setup._replace(groups=size * setup.groups))
        return (
            y.unflatten(3, (size, channels)).movedim(3, 0),
            *(each.unflatten(1, (size, setup.groups)).movedim(1, 0) for each in statistics),
        )


class NormBackward(InnerOperator):
    """The first derivatives, where a mode or a compiler looks on. Unwanted ones are empty."""

    schema = (
        f"_norm_backward(Tensor grad_output, {kernels.TENSORS}, bool needs_x, bool needs_weight, "
        f"bool needs_bias, bool needs_residual, {_SETUP}) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    records = (Setup,)

    @staticmethod
    def bind(grad: Tensor, x: Tensor, *rest: Any) -> Kernels:
        *needs, setup = rest[5:]
        _check_setup(x, setup)
        if needs[3] and setup.activation == "none":
            raise ValueError("without an activation, the residual's gradient is grad_output")

        def forward(grad: Tensor, *tensors: Any) -> Tensors:
            grads = kernels.gradients(grad, tensors, needs, setup)
            return tuple(grad.new_empty(0) if each is None else each for each in grads)

        return Kernels(forward)

    @staticmethod
    def fake(grad: Tensor, x: Tensor, *rest: Any) -> Tensors:
        features, channels = (x.shape, x.dtype), (x.shape[3:], accumulator_dtype(x))
        kinds = zip((features, channels, channels, features), rest[5:9], strict=True)
        return tuple(
            x.new_empty(shape, dtype=dtype) if is_needed else grad.new_empty(0)
            for (shape, dtype), is_needed in kinds
        )


def _dispatched_gradients(grad: Tensor, tensors: Tensors, needs: Needs, setup: Setup) -> Gradients:
    """As `kernels.gradients`. An op may not return its input, so that is passed on here."""
    computed = *needs[:3], needs[3] and setup.activation != "none"
    grads = norm_backward(grad, *tensors, *computed, setup) if any(computed) else [None] * 4
    passed = None, None, None, grad if needs[3] else None
    return [grads[k] if computed[k] else passed[k] for k in range(4)]


def _empty_statistics(x: Tensor, setup: Setup) -> list[Tensor]:
    sets = {"sample": x.shape[0], "none": 0}.get(setup.statistics, 1)
    return [x.new_empty((sets, setup.groups), dtype=statistics_dtype(x)) for _ in range(2)]


def _check_setup(x: Tensor, setup: Setup) -> None:
    """Checks what the kernels cannot, since anyone can call `torch.ops`."""
    check_tensor(x, "x", ("N", "H", "W", "C"))
    kinds = "batch", "sample", "given", "none"
    if setup.statistics not in kinds:
        raise ValueError(f"statistics must be one of {kinds}, but is {setup.statistics!r}")
    if not setup.eps >= 0:
        raise ValueError(f"eps must not be negative, but is {setup.eps}")
    channels, is_given = x.shape[3], setup.statistics == "given"
    if setup.groups != channels and (is_given or setup.groups < 1 or channels % setup.groups):
        raise ValueError(f"{channels} channels do not make {setup.groups} groups")


def _check_given(x: Tensor, mean: Optional, variance: Optional, setup: Setup) -> None:
    for name, tensor in ("mean", mean), ("variance", variance):
        if (tensor is not None) != (setup.statistics == "given"):
            raise ValueError(f"{name} must be a tensor if, and only if, statistics is 'given'")
        if tensor is not None:
            check_tensor(tensor, name, ("C",))
            check_shape(tensor, name, x.shape[3:])
            check_same_device(tensor, name, x, "x")


norm = extension.define(Norm)
norm_backward = extension.define(NormBackward)
