"""The activations by name, and their derivatives, in torch's own ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradops_utils.privacy import has_stock_opacus_hooks

Name = Literal["relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish"]
Activation = Name | None

Epilogue = tuple[str | None, float]
"""An activation, and its negative slope."""

NAMES: tuple[str, ...] = get_args(Name)
SMOOTH = "silu", "gelu", "gelu_tanh"
"""Those that take an exponential."""

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
}


def check_activation(activation: object, negative_slope: Any = 0.01) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in NAMES):
        raise ValueError(f"activation must be None or one of {NAMES}, but is {activation!r}")
    # With dynamic shapes, looking at a float makes Dynamo trace everything twice.
    if activation == "leaky_relu" and not isinstance(negative_slope, (int, float)):
        raise TypeError(f"negative_slope must be a number, but is {negative_slope!r}")


def fused_keywords(layer: Any, residual: Tensor | None) -> dict[str, Any]:
    """What a module passes to its function for the residual and the activation."""
    activation = layer.activation
    if residual is not None and activation and layer.training and has_stock_opacus_hooks(layer):
        raise RuntimeError(
            "Opacus would replay this layer without its residual. Add that and apply the "
            "activation outside the layer."
        )
    return {"residual": residual, "activation": activation, "negative_slope": layer.negative_slope}


def activate(z: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    if activation in (None, "none"):
        return z
    if activation == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    return _FUNCTIONS[activation](z)


def times_derivative(factor: Tensor, z: Tensor, activation: str, negative_slope: float) -> Tensor:
    """`factor` times the activation's derivative at z. It can be differentiated again."""
    if activation == "none":
        return factor
    if activation == "relu":
        return torch.where(z <= 0, 0, factor)
    if activation == "relu6":
        return torch.where((z <= 0) | (z >= 6), 0, factor)
    if activation == "leaky_relu":
        return torch.where(z > 0, factor, factor * negative_slope)
    if activation == "hardswish":
        return torch.where(z <= -3, 0, torch.where(z >= 3, factor, factor * (z / 3 + 0.5)))
    if activation == "gelu":
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return factor * (torch.erfc(-z / math.sqrt(2)) / 2 + z * density)
    # The others are z * sigmoid(u), where u is z or a cubic.
    linear, cubic = (1, 0.0) if activation == "silu" else (math.sqrt(8 / math.pi), 0.044715)
    u = linear * z * (1 + cubic * z * z)
    change = linear * z * u.sigmoid() * (-u).sigmoid()
    return factor * (u.sigmoid() + change + change * z * z * (3 * cubic))


def as_module(activation: str, negative_slope: float) -> nn.Module:
    if activation == "leaky_relu":
        return nn.LeakyReLU(negative_slope)
    if activation == "gelu_tanh":
        return nn.GELU("tanh")
    kinds = {"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "gelu": nn.GELU}
    return kinds.get(activation, nn.Hardswish)()
