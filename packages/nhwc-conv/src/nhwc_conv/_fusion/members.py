"""The modules that a chain may hold."""

from typing import Any

import torch
from torch import nn

from gradops_utils._torch_internals import has_hooks

from ..norms import fold_norm
from .classes import Pinned

_STATE = "weight", "bias", "running_mean", "running_var"


def why_not_conv(conv: nn.Conv2d) -> str | None:
    if has_hooks(conv):
        return "it has hooks"
    if any(
        getattr(type(conv), m) is not getattr(nn.Conv2d, m) for m in ("forward", "_conv_forward")
    ):
        return "its class has its own forward"
    return None


def is_norm(module: nn.Module | None) -> bool:
    return hasattr(module, "running_var")


def why_not_norm(norm: Any, may_pin: bool) -> str | None:
    """With `may_pin`, being in eval mode counts as frozen."""
    if has_hooks(norm):
        return "has hooks"
    if not follows_mode(norm):
        return None if _acts_frozen(norm) else "is not a plain batch norm"
    if norm.running_var is None:
        return "has no running statistics"
    if norm.training or not (may_pin or isinstance(norm, Pinned)):
        return "is in training mode"
    return None


def follows_mode(norm: nn.Module) -> bool:
    return type(norm).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)


def is_relu(module: nn.Module) -> bool:
    return type(module) is nn.ReLU and not has_hooks(module)


def is_known(module: nn.Module) -> bool:
    """Whether it is one of torch's layers or a frozen norm, with no other code to run."""
    is_torchs = type(module).forward.__module__.startswith("torch.nn.")
    has_layers = set(module._modules) - {"parametrizations"}
    is_plain = is_torchs and not has_layers and not isinstance(module, nn.Sequential)
    return not has_hooks(module) and (is_plain or (is_norm(module) and _acts_frozen(module)))


def _acts_frozen(norm: Any) -> bool:
    """Many libraries have their own frozen norm, so it is tried on made-up state, in both modes."""
    if set(norm._buffers) != set(_STATE) or not hasattr(norm, "eps") or norm._modules:
        return False
    ramp = torch.linspace(1, 2, norm.running_var.numel(), dtype=torch.float64, device="cpu")
    twin = object.__new__(type(norm))
    state = dict(zip(_STATE, (ramp, -ramp / 3, ramp / 5, ramp / 1000), strict=True))
    vars(twin).update(vars(norm), _buffers=state)
    x = ramp.view(-1, 1, 1) * ramp.new_tensor([[-9, 7], [0, 1]]).expand(2, 1, 2, 2)
    scale, bias = (t.view(-1, 1, 1) for t in fold_norm(twin, None, torch.float64))
    try:
        results = [twin.train(mode)(x.clone()) for mode in (False, True)]
        return all(torch.allclose(y, x * scale + bias, rtol=1e-9, atol=1e-9) for y in results)
    except (TypeError, ValueError, RuntimeError):
        return False
