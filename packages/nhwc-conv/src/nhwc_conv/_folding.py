"""Norms of fixed statistics, as a scale and a bias."""

from typing import Any

import torch
from torch import Tensor, nn

_STATE = "weight", "bias", "running_mean", "running_var"


def fold_norm(
    norm: Any, eps: float, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The scale and the bias that stand for adding `bias`, and then the norm."""
    scale, mean = (norm.running_var.to(dtype) + eps).rsqrt(), norm.running_mean.to(dtype)
    scale = scale if norm.weight is None else scale * norm.weight.to(dtype)
    shift = -mean if bias is None else bias.to(dtype) - mean
    if norm.bias is None:
        return scale, shift * scale
    return scale, torch.addcmul(norm.bias.to(dtype), shift, scale)


def follows_mode(norm: nn.Module) -> bool:
    """Whether it is one of torch's batch norms, which are fixed in eval mode."""
    return type(norm).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)


def frozen_eps(norm: Any) -> float | None:
    """Its epsilon, if it is a frozen norm of (N, C, H, W) tensors.

    Many libraries have their own, so it is tried on made-up state, in both modes.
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
            scale, bias = (t.view(-1, 1, 1) for t in fold_norm(twin, eps, None, torch.float64))
            if all(torch.allclose(y, x * scale + bias, rtol=1e-9, atol=1e-9) for y in results):
                return eps
    except (TypeError, ValueError, RuntimeError):
        pass
    return None
