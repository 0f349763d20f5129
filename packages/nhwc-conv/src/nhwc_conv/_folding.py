"""Norms of fixed statistics, as a scale and a bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradops_utils.arguments import accumulator_dtype

from ._native import define_for_cpu, extension
from .freezing import FrozenNorm

_STATE = "weight", "bias", "running_mean", "running_var"

Folded = tuple[Tensor, Tensor, Tensor, Tensor]
"""A scale and a bias, and for their gradients `added - mean` and the inverse deviation."""

fold_on_cpu = define_for_cpu(
    "_native_fold_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, "
    "Tensor? added, float eps) -> (Tensor, Tensor, Tensor, Tensor)"
)
_is_off_centre = extension.define_unrecorded(
    "_native_is_off_centre(Tensor mean, Tensor variance, float eps, float deviations) -> bool"
)
_MOST_DEVIATIONS = 32.0


def is_off_centre(eps: float, mean: Tensor, variance: Tensor) -> bool:
    """Whether a mean is so far from zero that folding would blur a gradient."""
    if extension.backend(mean.device) == "cpu":
        return _is_off_centre(mean, variance, eps, _MOST_DEVIATIONS)
    is_far = mean.square() > _MOST_DEVIATIONS**2 * (variance + eps)
    return not mean.is_meta and bool(is_far.any())


def fold_in_torch(x: Tensor, *norm: Any) -> Folded:
    """As `fold_on_cpu`, on any device."""
    mean, variance, weight, bias, added, eps = norm
    return _fold(mean, variance, weight, bias, eps, added, accumulator_dtype(x))


def _fold(
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    added: Tensor | None,
    dtype: torch.dtype,
) -> Folded:
    """What stands for adding `added`, and then the norm."""
    inverse_deviation, mean = (variance.to(dtype) + eps).rsqrt(), mean.to(dtype)
    scale = inverse_deviation if weight is None else inverse_deviation * weight.to(dtype)
    centred = -mean if added is None else added - mean
    shift = centred * scale if bias is None else torch.addcmul(bias.to(dtype), centred, scale)
    return scale, shift, centred, inverse_deviation


def fold_steps(
    steps: Sequence[tuple[Any, ...]], bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """The scale and the bias that stand for adding `bias`, and then these steps on each channel.

    A step is "norm" and the first five arguments of `_fold`, or an operation and its operand.
    """
    scale, shift = None, None if bias is None else bias.to(dtype)
    for kind, first, *rest in steps:
        factor = None
        if kind == "norm":
            variance, weight, term, eps = rest
            factor, shift, _, _ = _fold(first, variance, weight, term, eps, shift, dtype)
        elif kind in ("mul", "div"):
            factor = first.flatten().to(dtype).pow(1 if kind == "mul" else -1)
            shift = None if shift is None else shift * factor
        else:
            term = first.flatten().to(dtype).mul(1 if kind == "add" else -1)
            shift = term if shift is None else shift + term
        if factor is not None:
            scale = factor if scale is None else scale * factor
    return scale, shift


def fold_module(norm: Any, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _fold(norm.running_mean, norm.running_var, norm.weight, norm.bias, eps, None, dtype)[:2]


def follows_mode(norm: nn.Module) -> bool:
    """Whether the norm has `FrozenNorm`'s forward or torch's, which is fixed in eval mode."""
    known = FrozenNorm.forward, nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward
    return type(norm).forward in known


def frozen_eps(norm: Any) -> float | None:
    """The module's epsilon, if it acts as a frozen norm of (N, C, H, W) tensors.

    Many libraries have their own such class, so it is tested on made-up state, in both modes.
    """
    if {name for name, t in norm._buffers.items() if t is not None} != set(_STATE) or norm._modules:
        return None
    ramp = torch.linspace(1, 2, norm.running_var.numel(), dtype=torch.float64, device="cpu")
    twin = object.__new__(type(norm))
    state = dict(zip(_STATE, (ramp, -ramp / 3, ramp / 5, ramp / 1000), strict=True))
    vars(twin).update(vars(norm), _buffers=norm._buffers | state)
    x = ramp.view(-1, 1, 1) * ramp.new_tensor([[-9, 7], [0, 1]]).expand(2, 1, 2, 2)
    try:
        results = [twin.train(mode).forward(x.clone()) for mode in (False, True)]
        for eps in [norm.eps] if hasattr(norm, "eps") else [0.0, 1e-5]:
            scale, bias = (t.view(-1, 1, 1) for t in fold_module(twin, eps, torch.float64))
            if all(torch.allclose(y, x * scale + bias, rtol=1e-9, atol=1e-9) for y in results):
                return eps
    except (TypeError, ValueError, RuntimeError):
        pass
    return None
