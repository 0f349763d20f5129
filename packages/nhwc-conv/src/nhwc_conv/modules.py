"""Layers of (N, H, W, C) tensors, with torch's constructor arguments.

Their weights have torch's shape, in channels_last memory. The classes that end in `_NHWC` have
SageMaker CV's names, and like it have weights of the literal shape (K, R, S, C).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize
from torch.types import Device

from gradops_utils._torch_internals import has_hooks, is_fsdp_attribute
from gradops_utils.conv.engines import Engine, check_engine
from gradops_utils.conv.geometry import Ints, Padding, PaddingMode

from . import _checkpoints
from ._activations import Activation, as_module, check_activation, fused_keywords
from ._shapes import as_nchw, as_nhwc, check_channels
from .functional import conv_transpose2d, layer_conv2d
from .layout import check_rank
from .resampling import max_pool2d

__all__ = [
    "Conv2d",
    "Conv2d_NHWC",
    "ConvTranspose2d",
    "ConvTranspose2d_NHWC",
    "MaxPool2d",
    "MaxPool2d_NHWC",
]

Layer = TypeVar("Layer", bound="_Convolution")
Target = TypeVar("Target", bound=nn.Module)


class _Convolution(nn.Module):
    """The layers' base. Code that found one of torch's would take its input for (N, C, H, W)."""

    _TORCH: ClassVar[Any]
    _IS_SAGEMAKERS: ClassVar[bool] = False
    _SETTINGS: ClassVar[Sequence[str]] = (
        *("in_channels", "out_channels", "kernel_size", "stride"),
        *("padding", "dilation", "groups", "padding_mode"),
    )

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: Any
    dilation: tuple[int, int]
    groups: int
    padding_mode: str

    weight_is_nhwc: bool = True
    """Whether the weight has the literal shape, as it does in every pickle of format 1."""

    def __init__(self, twin: _ConvNd, device: Device, engine: Engine, pad_channels: bool) -> None:
        """`twin` is torch's layer on the meta device, which has checked the arguments."""
        super().__init__()
        check_engine(engine)
        self.engine, self.pad_channels = engine, pad_channels
        for name in self._SETTINGS:
            setattr(self, name, getattr(twin, name))
        self.weight_is_nhwc = self._IS_SAGEMAKERS
        blank = torch.empty(twin.weight.shape, device=device, dtype=twin.weight.dtype)
        self.weight = nn.Parameter(self._laid_out(blank))
        has_bias = twin.bias is not None
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.out_channels)) if has_bias else None
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws what torch's layer would, from the same state of the generator."""
        own = as_nchw(self._literal_weight())
        weight = nn.init.kaiming_uniform_(own.new_empty(own.shape), a=math.sqrt(5))
        own.copy_(weight)
        if self.bias is not None:
            bound = max(math.prod(weight.shape[1:]), 1) ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    @classmethod
    def from_torch(cls: type[Layer], layer: nn.Module, **options: Any) -> Layer:
        """Converts torch's `layer`, copying its parameters. `options` are our keyword-only ones."""
        check_kind(layer, cls._TORCH)
        ours = cls(**_settings(layer, cls._SETTINGS), **options)
        source = cast(_ConvNd, layer)
        return _copy_state(source, ours, ours._laid_out(source.weight.detach()))

    def to_torch(self) -> nn.Module:
        """Converts this layer to torch's, copying the parameters."""
        own = as_nchw(self._literal_weight().detach())
        weight = own.clone(memory_format=torch.contiguous_format)
        return _copy_state(self, self._TORCH(**_settings(self, self._SETTINGS)), weight)

    def _literal_weight(self) -> Tensor:
        return self.weight if self.weight_is_nhwc else as_nhwc(self.weight)

    def _literal_shape(self) -> tuple[int, ...]:
        """The weight's literal shape, without reading it, which would advance a spectral norm."""
        channels = self.out_channels, self.in_channels
        first, last = channels if self._TORCH is nn.Conv2d else channels[::-1]
        return first, *self.kernel_size, last // self.groups

    def _laid_out(self, weight: Tensor) -> Tensor:
        """Copies a weight of torch's shape into the shape and layout that this layer keeps."""
        literal = as_nhwc(weight).clone(memory_format=torch.contiguous_format)
        return (literal if self.weight_is_nhwc else as_nchw(literal)).detach()

    # Torch's pruning and FSDP take only contiguous Parameters. The kernels take any.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight_orig" and param is not None:
            param.data = param.data.contiguous()
        super().register_parameter(name, param)

    def __getattr__(self, name: str) -> Any:
        if is_fsdp_attribute(name):  # FSDP is sharding a module that holds this one.
            self._make_contiguous()
        return super().__getattr__(name)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if any(map(is_fsdp_attribute, vars(self))):  # FSDP is sharding this module.
            self._make_contiguous()
        return super().named_children()

    def _make_contiguous(self) -> None:
        for parameter in self.parameters():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if _checkpoints.is_ambiguous(self._literal_shape()) and not self._IS_SAGEMAKERS:
            mark = torch.tensor(self.weight_is_nhwc, device="cpu")
            destination[prefix + _checkpoints.MARK] = mark

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        unmarked = True if self._IS_SAGEMAKERS else None
        _checkpoints.adapt(state_dict, prefix, self._literal_shape(), self.weight_is_nhwc, unmarked)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        usual = {"activation": None, "negative_slope": 0.01, "engine": "auto", "pad_channels": True}
        unusual = [f"{k}={vars(self)[k]!r}" for k, v in usual.items() if vars(self).get(k, v) != v]
        twin = self._TORCH(**_settings(self, self._SETTINGS))
        return ", ".join([twin.extra_repr(), *unusual])


class Conv2d(_Convolution):
    """`torch.nn.Conv2d` on `nhwc_conv.conv2d`."""

    _TORCH: ClassVar[Any] = nn.Conv2d

    negative_slope: float = 0.01

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        negative_slope: float = 0.01,
        engine: Engine = "auto",
        pad_channels: bool = True,
    ) -> None:
        check_activation(activation, negative_slope)
        shape = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        twin = self._TORCH(*shape, bias, padding_mode, "meta", dtype)
        super().__init__(twin, device, engine, pad_channels)
        self.activation, self.negative_slope = activation, negative_slope

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        fused = fused_keywords(self, residual)
        options = {"engine": self.engine, "pad_channels": self.pad_channels}
        return layer_conv2d(
            self, self.padding, x, self._literal_weight(), self.bias, **fused, **options
        )

    def to_torch(self) -> nn.Module:
        """Converts to torch's layer, copying the parameters. An activation makes a Sequential."""
        conv = super().to_torch()
        if self.activation is None:
            return conv
        return nn.Sequential(conv, as_module(self.activation, self.negative_slope)).train(
            self.training
        )


class ConvTranspose2d(_Convolution):
    """`torch.nn.ConvTranspose2d` on `nhwc_conv.conv_transpose2d`."""

    _TORCH: ClassVar[Any] = nn.ConvTranspose2d
    _SETTINGS = (*_Convolution._SETTINGS, "output_padding")

    output_padding: tuple[int, int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        engine: Engine = "auto",
        pad_channels: bool = True,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, padding, output_padding, groups
        twin = self._TORCH(*shape, bias, dilation, padding_mode, "meta", dtype)
        super().__init__(twin, device, engine, pad_channels)

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` is (H, W) or (N, H, W, C), and takes the place of `output_padding`."""
        extra: Ints = self.output_padding
        if output_size is not None:
            check_rank(x, "(N, H, W, C)")
            check_channels(x.shape, self.in_channels, self._literal_shape())
            size = output_size[1:3] if len(output_size) == 4 else output_size
            geometry = self.stride, self.padding, self.kernel_size, 2, self.dilation
            extra = self._TORCH._output_padding(self, as_nchw(x), list(size), *geometry)
        steps = self.stride, self.padding, extra, self.groups, self.dilation
        operands = x, self._literal_weight(), self.bias, *steps
        return conv_transpose2d(*operands, engine=self.engine, pad_channels=self.pad_channels)


class MaxPool2d(nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on `nhwc_conv.max_pool2d`."""

    def forward(self, x: Tensor) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool2d(x, *geometry, self.ceil_mode, self.return_indices)

    @classmethod
    def from_torch(cls, layer: nn.Module) -> "MaxPool2d":
        check_kind(layer, nn.MaxPool2d)
        settings = {name: getattr(layer, name) for name in cls.__constants__}
        return cls(**settings).train(layer.training)

    def to_torch(self) -> nn.MaxPool2d:
        settings = {name: getattr(self, name) for name in self.__constants__}
        return nn.MaxPool2d(**settings).train(self.training)


class Conv2d_NHWC(Conv2d):
    """`Conv2d` with a weight of shape (K, R, S, C / groups)."""

    _IS_SAGEMAKERS = True


class ConvTranspose2d_NHWC(ConvTranspose2d):
    """`ConvTranspose2d` with a weight of shape (Cin, R, S, Cout / groups)."""

    _IS_SAGEMAKERS = True


MaxPool2d_NHWC = MaxPool2d


def check_kind(layer: object, kind: type[nn.Module]) -> None:
    if not isinstance(layer, kind):
        raise TypeError(
            f"layer must be a torch.nn.{kind.__name__}, but is a {type(layer).__name__}"
        )
    methods = "forward", "_conv_forward"
    if any(getattr(type(layer), name, None) is not getattr(kind, name, None) for name in methods):
        raise TypeError(f"layer is a {type(layer).__name__}, whose own forward would be lost")
    if has_hooks(layer) or parametrize.is_parametrized(layer):
        raise TypeError(
            "layer has hooks or parametrizations, which would be lost: remove them first"
        )


def _settings(layer: nn.Module, names: Sequence[str]) -> dict[str, Any]:
    """The constructor arguments of a layer like this one, on the meta device."""
    settings = {name: getattr(layer, name) for name in names}
    return settings | {"bias": layer.bias is not None, "device": "meta"}


def _copy_state(source: _ConvNd | _Convolution, target: Target, weight: Tensor) -> Target:
    """Gives `target` the source's bias and mode, and `weight`, which is a copy already."""
    target.weight = nn.Parameter(weight, source.weight.requires_grad)
    if source.bias is not None:
        target.bias = nn.Parameter(source.bias.detach().clone(), source.bias.requires_grad)
    return target.train(source.training)
