"""The modules that a chain may hold."""

from typing import Any

from torch import nn

from gradops_utils._torch_internals import has_hooks

from .._folding import follows_mode, frozen_eps
from .classes import Pinned, is_compiled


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
        return "is not a plain batch norm" if frozen_eps(norm) is None else None
    if norm.running_var is None:
        return "has no running statistics"
    if norm.training or not (may_pin or isinstance(norm, Pinned)):
        return "is in training mode"
    return None


def is_relu(module: nn.Module) -> bool:
    return type(module) is nn.ReLU and not has_hooks(module)


def is_known(module: nn.Module) -> bool:
    """Whether it is one of torch's layers or a frozen norm, with no other code to run."""
    if is_compiled(module) or has_hooks(module):
        return False
    is_torchs = type(module).forward.__module__.startswith("torch.nn.")
    has_layers = set(module._modules) - {"parametrizations"}
    is_plain = is_torchs and not has_layers and not isinstance(module, nn.Sequential)
    return is_plain or (is_norm(module) and frozen_eps(module) is not None)


def gives_tensor(module: nn.Module) -> bool:
    """Whether neither its result nor any part of that can be None."""
    if type(module) is nn.Sequential and not has_hooks(module):
        return all(map(gives_tensor, module))
    return is_known(module)
