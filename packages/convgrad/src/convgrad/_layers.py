"""The methods that a converted layer has in place of its class's. Pickles name them.

Each gives way to the class's own while someone has patched that, or the function that it calls.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import conv as torchs_layers
from torch.overrides import TorchFunctionMode

from gradops_utils._torch_internals import constant_under_dynamo
from gradops_utils._torch_internals.tracers import is_exporting
from gradops_utils.conv.aten import CONVOLUTIONS, TRANSPOSED
from gradops_utils.conv.geometry import padding_of
from gradops_utils.conversion import drop_method, method_of, set_method
from gradops_utils.privacy import misreads_padding

from . import functional
from .functional import conv, conv_transpose

KINDS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d

_NAMES = "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"
_BUILTINS: tuple[Any, ...] = *CONVOLUTIONS, *TRANSPOSED
_DROP_INS = tuple(getattr(functional, name) for name in _NAMES)


@constant_under_dynamo
def _is_torchs(function: object) -> bool:
    """Goes by where the function was written, since a patch may be older than this module."""
    home = getattr(function, "__globals__", None)
    return home is vars(torchs_layers) or home is vars(F)


# Finding a method here saves a warm call the frame of `_is_torchs`.
_METHODS = [vars(kind).get("_conv_forward", kind.forward) for kind in KINDS]
_UNPATCHED = tuple(method if _is_torchs(method) else None for method in _METHODS)


def stock_of(module: object) -> type | None:
    return next((kind for kind in KINDS if isinstance(module, kind)), None)


def method_name(layer: Any) -> str:
    """The method in which torch's layer calls its function."""
    return "_conv_forward" if isinstance(layer, KINDS[:3]) else "forward"


def is_converted(layer: Any) -> bool:
    return method_of(layer, method_name(layer)) is not None


def install(layer: Any) -> None:
    name = method_name(layer)
    is_overridden = getattr(type(layer), name) is not getattr(stock_of(layer), name)
    if name == "forward":
        set_method(layer, name, own_forward if is_overridden else transposed_forward)
    else:
        set_method(layer, name, own_conv_forward if is_overridden else conv_forward)


def uninstall(layer: Any) -> None:
    drop_method(layer, method_name(layer))
    vars(layer).pop("engine", None)


def conv_forward(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dims, method = len(layer.kernel_size), type(layer)._conv_forward
    engine = getattr(layer, "engine", None)  # A wrapper may still call this after `revert`.
    if layer.padding_mode != "zeros" and layer._forward_hooks:
        _refuse_opacus_sampler(layer)
    if (
        engine is None
        or getattr(F, _NAMES[dims - 1]) is not _BUILTINS[dims - 1]
        or not (method is _UNPATCHED[dims - 1] or _is_torchs(method))
        or (layer.padding_mode != "zeros" and not _is_torchs(F.pad))
    ):
        return method(layer, input, weight, bias)
    steps = layer.stride, padding_of(layer), layer.dilation, layer.groups, layer.padding_mode
    # Private training, which hooks each layer, spares our node the weight's gradient.
    return conv(dims, input, weight, bias, steps, engine, bool(layer._forward_hooks))


def _refuse_opacus_sampler(layer: Any) -> None:
    """Its gradients would be wrong, and ghost clipping would take their norms for the true ones."""
    if layer.training and torch.is_grad_enabled() and layer.weight.requires_grad:
        for hook in layer._forward_hooks.values():
            if isinstance(hook, MethodType) and misreads_padding(hook.__self__, layer):
                raise RuntimeError(
                    f"Opacus's own per-sample gradients are wrong for padding_mode="
                    f"{layer.padding_mode!r}. Call convgrad.opacus.register() before make_private."
                )


def transposed_forward(layer: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    dims, method = len(layer.kernel_size), type(layer).forward
    engine = getattr(layer, "engine", None)
    if (
        engine is None
        or getattr(F, _NAMES[dims + 2]) is not _BUILTINS[dims + 2]
        or not (method is _UNPATCHED[dims + 2] or _is_torchs(method))
    ):
        return method(layer, input) if output_size is None else method(layer, input, output_size)
    if layer.padding_mode != "zeros":
        raise ValueError(f"padding_mode must be 'zeros', but is {layer.padding_mode!r}")
    output_padding = layer._output_padding(
        input, output_size, layer.stride, layer.padding, layer.kernel_size, dims, layer.dilation
    )
    steps = layer.stride, layer.padding, layer.dilation, layer.groups, "zeros"
    options = steps, output_padding, engine, bool(layer._forward_hooks)
    return conv_transpose(dims, input, layer.weight, layer.bias, *options)


def own_conv_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return _rerouted(type(layer)._conv_forward, layer, args, kwargs)


def own_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return _rerouted(type(layer).forward, layer, args, kwargs)


def _rerouted(method: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Runs a subclass's method. Its `super()` skips the instance, so a mode catches the call."""
    engine = getattr(layer, "engine", None)
    if engine is None or is_exporting():
        return method(layer, *args, **kwargs)
    with _Rerouting(engine):
        return method(layer, *args, **kwargs)


class _Rerouting(TorchFunctionMode):
    def __init__(self, engine: str) -> None:
        self.engine = engine

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _BUILTINS:
            return _DROP_INS[_BUILTINS.index(function)](*args, **kwargs or {}, engine=self.engine)
        return function(*args, **kwargs or {})
