"""Frozen batch norms of (N, H, W, C) tensors."""

import sys
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.types import Device

from gradops_utils._torch_internals import has_hooks
from gradops_utils.arguments import accumulator_dtype

from ._folding import fold_module, follows_mode, frozen_eps
from ._shapes import check_channels
from ._tracing import needs_torchs_ops
from .layout import check_rank
from .norm_layers import BatchNorm2d

__all__ = ["FrozenBatchNorm2d", "FrozenBatchNorm2d_NHWC"]

Norm = TypeVar("Norm", bound="FrozenBatchNorm2d")


class FrozenBatchNorm2d(nn.Module):
    """A batch norm whose statistics and affine terms are all buffers, like torchvision's."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    _BUFFERS: ClassVar = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps = num_features, eps
        for name in self._BUFFERS:
            self.register_buffer(name, torch.empty(num_features, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, value in self._BUFFERS.items():
            getattr(self, name).fill_(value)

    def scale_and_bias(self) -> tuple[Tensor, Tensor]:
        """What `conv2d` takes to apply this norm itself."""
        return fold_module(self, self.eps, accumulator_dtype(self.running_var))

    def forward(self, x: Tensor) -> Tensor:
        check_rank(x, "(N, H, W, C)")
        if not needs_torchs_ops(x):
            check_channels(x.shape, self.num_features, self.weight.shape)
        scale, bias = self.scale_and_bias()
        return torch.addcmul(bias, x, scale).to(torch.promote_types(x.dtype, self.weight.dtype))

    @classmethod
    def from_torch(cls: type[Norm], layer: Any) -> Norm:
        """Converts a `BatchNorm2d` or a frozen one, copying its state and its epsilon."""
        variance = getattr(layer, "running_var", None)
        if variance is None:
            raise TypeError(f"layer must be a norm with a running_var, but is {layer!r}")
        is_ours = type(layer).forward is BatchNorm2d.forward and layer.activation is None
        is_known = is_ours or follows_mode(layer) or isinstance(layer, FrozenBatchNorm2d)
        eps = layer.eps if is_known else frozen_eps(layer)
        if eps is None or has_hooks(layer):
            raise TypeError(
                f"layer is a {type(layer).__name__} whose forward or hooks would be lost"
            )
        ours = cls(len(variance), eps, device=variance.device, dtype=variance.dtype)
        _copy_buffers(layer, ours)
        return ours

    def to_torch(self) -> nn.BatchNorm2d:
        """A `BatchNorm2d` in eval mode and without gradients. Its `train()` would unfreeze it."""
        device, dtype = self.running_var.device, self.running_var.dtype
        eps = self.eps or sys.float_info.min  # torch 2.10 and 2.11 refuse 0.
        layer = nn.BatchNorm2d(self.num_features, eps, device=device, dtype=dtype)
        _copy_buffers(self, layer)
        return layer.requires_grad_(False).eval()

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class FrozenBatchNorm2d_NHWC(FrozenBatchNorm2d):
    """SageMaker CV's frozen norm, which adds no epsilon to the variance."""

    def __init__(
        self,
        num_features: int,
        eps: float = 0.0,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, device=device, dtype=dtype)


@torch.no_grad()
def _copy_buffers(source: nn.Module, target: nn.Module) -> None:
    for name in FrozenBatchNorm2d._BUFFERS:
        if getattr(source, name) is not None:
            getattr(target, name).copy_(getattr(source, name))
