"""Norms of (N, H, W, C) tensors that train, with torch's constructor arguments and state."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gradops_utils.privacy import has_stock_opacus_hooks

from ._activations import Activation, check_activation
from ._norm import plan, synchronised
from ._shapes import check_channels
from ._tracing import needs_torchs_ops
from .functional import batch_norm, group_norm
from .layout import check_rank

__all__ = ["BatchNorm2d", "GroupNorm", "SyncBatchNorm"]


class _WithActivation:
    """A mixin, so that each class's constructor ends in torch's."""

    # `device` is spelled out because torch.nn.utils.skip_init looks for it.
    def __init__(
        self,
        *args: Any,
        device: Any = None,
        activation: Activation = None,
        negative_slope: float = 0.01,
        **kwargs: Any,
    ) -> None:
        check_activation(activation, negative_slope)
        super().__init__(*args, **kwargs, **({} if device is None else {"device": device}))
        self.activation, self.negative_slope = activation, negative_slope

    def _epilogue(self: Any, x: Tensor, channels: int, residual: Tensor | None) -> dict[str, Any]:
        """Checks x, which a norm without state could not, and returns the functions' keywords."""
        if not needs_torchs_ops(x):
            check_rank(x, "(N, H, W, C)")
            check_channels(x.shape, channels, (channels,))
        if (
            residual is not None
            and self.activation
            and self.training
            and has_stock_opacus_hooks(self)
        ):
            raise RuntimeError(
                "Opacus would replay this layer without its residual. Add that and apply the "
                "activation outside the layer."
            )
        return {
            "residual": residual,
            "activation": self.activation,
            "negative_slope": self.negative_slope,
        }

    def extra_repr(self) -> str:
        torchs = super().extra_repr()  # type: ignore[misc]
        own = f", activation={self.activation!r}" if self.activation else ""
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return f"{torchs}{own}{slope}"


class BatchNorm2d(_WithActivation, _BatchNorm):
    """`torch.nn.BatchNorm2d` on `nhwc_conv.batch_norm`. It also takes `activation=`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        options = self._epilogue(x, self.num_features, residual)
        momentum: Any = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # A tensor, since reading the count would synchronise.
                momentum = self.num_batches_tracked.double().reciprocal()
        is_untracked = self.training and not self.track_running_stats
        running = (None, None) if is_untracked else (self.running_mean, self.running_var)
        training = self.training or (self.running_mean is None and self.running_var is None)
        if training and has_stock_opacus_hooks(self):
            raise RuntimeError(
                "A batch norm mixes samples, so it cannot be private: use GroupNorm."
            )
        return self._normalise(x, running, training, momentum, options)

    def _normalise(
        self, x: Tensor, running: Any, training: bool, momentum: Any, options: dict[str, Any]
    ) -> Tensor:
        mean, variance = running
        affine = self.weight, self.bias
        return batch_norm(x, mean, variance, *affine, training, momentum, self.eps, **options)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # `update_bn` finds only a `_BatchNorm`, but torch would also replace one with its own.
        if sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
            raise TypeError(
                "torch's SyncBatchNorm would take this layer's input for (N, C, H, W). Call "
                "nhwc_conv.SyncBatchNorm.convert_sync_batchnorm(model), which converts both kinds."
            )
        return super().named_children()


class SyncBatchNorm(BatchNorm2d):
    """`BatchNorm2d`, whose statistics in training are those of all the processes' batches."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device=device, dtype=dtype, **options)
        self.process_group = process_group

    def _normalise(
        self, x: Tensor, running: Any, training: bool, momentum: Any, options: dict[str, Any]
    ) -> Tensor:
        is_distributed = self.training and dist.is_available() and dist.is_initialized()
        if not is_distributed or dist.get_world_size(self.process_group) == 1:
            return super()._normalise(x, running, training, momentum, options)
        tensors = x, self.weight, self.bias, options["residual"]
        epilogue = self.activation, self.negative_slope
        planned = plan.synchronised((*tensors, *running), self.eps, epilogue)
        operands = planned.cast(tensors), running, momentum, planned.options[0], self.process_group
        if torch.compiler.is_compiling():
            return torch.compiler.disable(synchronised.norm)(*operands)
        return synchronised.norm(*operands)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Synchronises each batch norm in `module`, ours in place and torch's as torch does."""
        if type(module) in (BatchNorm2d, SyncBatchNorm):
            module.__class__ = cls
            module.process_group = process_group
        elif isinstance(module, BatchNorm2d):
            raise TypeError(f"a {type(module).__name__} would lose its own class")
        elif isinstance(module, _BatchNorm):
            return nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)  # type: ignore[no-untyped-call]
        else:
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class GroupNorm(_WithActivation, nn.GroupNorm):
    """`torch.nn.GroupNorm` on `nhwc_conv.group_norm`. It also takes `activation=`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        options = self._epilogue(x, self.num_channels, residual)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps, **options)
