"""A layer in stages: ATen's convolution on channels_last views, and an epilogue of one pass."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Gradients, Needs
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv import aten
from gradops_utils.conv.aten import Kernel, Optional
from gradops_utils.conv.problem import Problem
from gradops_utils.plans import on_first_use

from . import _fallback
from ._fallback import resize_groups
from ._shapes import as_nchw, as_nhwc, channels_last


class Staged:
    """Each group's channels are padded to a `multiple`. The epilogue drops and adds the padding."""

    def __init__(
        self,
        problem: Problem,
        multiple: int = 1,
        epilogue: Kernel = _fallback.epilogue_in_place,
        epilogue_backward: Callable[..., Sequence[Tensor]] = _fallback.epilogue_backward,
    ) -> None:
        self._epilogue, self._epilogue_backward = epilogue, epilogue_backward
        self._groups = groups = problem.geometry.groups
        (batch, self._inputs, *size), self._outputs = problem.input, problem.output[1]
        step = multiple * groups
        inputs, outputs = (-(-n // step) * step for n in (self._inputs, self._outputs))
        self._padded_inputs, self._padded_outputs = inputs, outputs
        padded = problem._replace(
            input=(batch, inputs, *size),
            weight=(outputs, inputs // groups, *problem.kernel_size),
            output=(batch, outputs, *problem.output[2:]),
        )
        self._output = _following_weight(aten.output, padded, 1)
        self._grad_input = _following_weight(aten.grad_input, padded, 1)
        self._gradients = _following_weight(aten.gradients, padded, 2)

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Optional,
        scale: Optional,
        residual: Optional,
        relu: bool,
    ) -> Tensor:
        early = None
        # oneDNN adds a bias as it goes, where torch follows cuDNN with a pass of its own.
        is_only_bias = bias is not None and not relu and scale is residual is None
        if is_only_bias and x.is_cpu and self._outputs == self._padded_outputs:
            early, bias = bias.to(x.dtype), None  # type: ignore[union-attr]
        sums = self._output(self._features(x, self._padded_inputs), self._weight(weight), early)
        return self._apply_epilogue(sums, self._outputs, bias, scale, residual, relu)

    def conv_transpose2d(self, y: Tensor, weight: Tensor, bias: Optional) -> Tensor:
        sums = self._grad_input(self._features(y, self._padded_outputs), self._weight(weight), None)
        return self._apply_epilogue(sums, self._inputs, bias)

    def conv2d_backward(
        self,
        grad: Tensor,
        x: Optional,
        weight: Optional,
        scale: Optional,
        y: Optional,
        needs: Needs,
    ) -> Gradients:
        needs_x, needs_weight, needs_bias, needs_scale, needs_residual = needs
        needs_unscaled = needs_weight or needs_scale
        # A scale's gradient comes from the weight's (see csrc/cpu/scaling.h), which a small scale
        # would erase. So the scale is split: its part below 1 (`late`) multiplies the weights,
        # where it cannot overflow, and only the rest (`early`) multiplies the upstream gradient.
        early, late = scale, None
        if needs_scale and scale is not None:
            early = scale.abs().clamp(min=1).nan_to_num(1, 1)
            late = scale / early

        # With no scale or padding, the sums' gradient equals the residual's, or even `grad`.
        is_padded = self._outputs != self._padded_outputs
        is_plain = early is None and not is_padded and (needs_residual or y is None)
        needs_sums = (needs_x or needs_unscaled) and not is_plain
        grad_x = grad_weight = grad_scale = grad_bias = grad_residual = None
        if needs_sums or needs_bias or needs_residual:
            flags = needs_sums, needs_bias, needs_residual
            grad_sums, grad_bias, grad_residual = self._epilogue_backward(
                grad, y, early, self._padded_outputs, self._groups, *flags
            )
            grad = grad_sums if needs_sums else grad_residual if needs_residual else grad
        if not (needs_x or needs_unscaled):
            return None, None, grad_bias, None, grad_residual

        features = None if x is None else self._features(x, self._padded_inputs)
        scaled = None if weight is None else self._weight(scaled_weight(weight, late, grad))
        dx, dw, _ = self._gradients(
            as_nchw(grad), features, scaled, (needs_x, needs_unscaled, False)
        )
        if needs_x:
            grad_x = self._apply_epilogue(dx, self._inputs)
        if needs_unscaled:
            own = as_nhwc(dw)[..., : self._inputs // self._groups]
            unscaled = resize_groups(own, self._outputs, self._groups, dim=0)
            if needs_weight:
                grad_weight = scaled_weight(unscaled, late, grad)
                # A contiguous weight's gradient may already have that weight's format.
                if not as_nchw(grad_weight).is_contiguous():
                    grad_weight = grad_weight.contiguous()
            if needs_scale and weight is not None:
                grad_scale = (unscaled.to(accumulator_dtype(grad)) * weight).sum((1, 2, 3))
                grad_scale = grad_scale if early is None else grad_scale / early
        return grad_x, grad_weight, grad_bias, grad_scale, grad_residual

    def _features(self, features: Tensor, channels: int) -> Tensor:
        return as_nchw(resize_groups(features, channels, self._groups))

    def _weight(self, weight: Tensor) -> Tensor:
        weight = resize_groups(weight, self._padded_inputs // self._groups, 1)
        return as_nchw(resize_groups(weight, self._padded_outputs, self._groups, dim=0))

    def _apply_epilogue(
        self,
        sums: Tensor,
        channels: int,
        bias: Optional = None,
        scale: Optional = None,
        residual: Optional = None,
        relu: bool = False,
    ) -> Tensor:
        sums = as_nhwc(sums).contiguous()
        if sums.shape[3] == channels and not relu and bias is scale is residual is None:
            return sums
        return self._epilogue(sums, bias, scale, residual, channels, self._groups, relu)


def _following_weight(
    bind: Callable[[Problem], Callable[..., Any]], problem: Problem, position: int
) -> Callable[..., Any]:
    """ATen's kernel, in the format of the weight at `position` if that saves copying.

    oneDNN takes either format, so it is the features that are copied if they are the smaller.
    """
    usual = on_first_use(partial(bind, problem))
    is_heavy = math.prod(problem.weight) >= math.prod(problem.input) + math.prod(problem.output)
    if not (is_heavy and problem.device.type == "cpu" and min(problem.taps, problem.weight[1]) > 1):
        return usual
    planar = on_first_use(partial(bind, problem._replace(channels_last=False)))

    def run(*args: Any) -> Any:
        weight = args[position]
        return (planar if weight is not None and weight.is_contiguous() else usual)(*args)

    return run


class Empty:
    """A layer whose convolution has no terms, or no results."""

    def __init__(self, problem: Problem) -> None:
        self._x, self._weight = channels_last(problem.input), channels_last(problem.weight)
        self._y = channels_last(problem.output)

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Optional,
        scale: Optional,
        residual: Optional,
        relu: bool,
    ) -> Tensor:
        return _fallback.epilogue(x.new_zeros(self._y), bias, scale, residual, self._y[3], 1, relu)

    def conv_transpose2d(self, y: Tensor, weight: Tensor, bias: Optional) -> Tensor:
        return _fallback.epilogue(y.new_zeros(self._x), bias, None, None, self._x[3], 1, False)

    def conv2d_backward(
        self,
        grad: Tensor,
        x: Optional,
        weight: Optional,
        scale: Optional,
        y: Optional,
        needs: Needs,
    ) -> Gradients:
        grads = [each.zero_() for each in empty_gradients(grad, self._x, self._weight, needs)]
        flags = False, needs[2], needs[4]
        _, grads[2], grads[4] = _fallback.epilogue_backward(grad, y, None, 0, 1, *flags)
        return grads


def empty_gradients(
    grad: Tensor, x: Sequence[int], weight: Sequence[int], needs: Needs
) -> tuple[Tensor, ...]:
    """Uninitialised gradients of x, weight, bias, scale and residual. Unneeded ones are empty."""
    shapes = x, weight, weight[:1], weight[:1], grad.shape
    kinds = zip(shapes, _gradient_dtypes(grad), needs, strict=True)
    return tuple(grad.new_empty(shape if need else (0,), dtype=d) for shape, d, need in kinds)


def as_gradients(grads: Gradients, like: Tensor) -> tuple[Tensor, ...]:
    """Gives gradients the dtypes and strides of `empty_gradients`, and no elements for None."""
    pairs = zip(grads, _gradient_dtypes(like), strict=True)
    return tuple(
        like.new_empty(0, dtype=d) if g is None else g.to(d).contiguous() for g, d in pairs
    )


def _gradient_dtypes(grad: Tensor) -> Sequence[torch.dtype]:
    own, wide = grad.dtype, accumulator_dtype(grad)
    return own, own, wide, wide, own


def scaled_weight(weight: Tensor, scale: Optional, like: Tensor) -> Tensor:
    return (weight if scale is None else weight * scale.view(-1, 1, 1, 1)).to(like.dtype)
