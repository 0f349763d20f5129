"""Norms of (N, H, W, C) tensors that train, with torch's constructor arguments and state."""

import copy
import sys
import traceback
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm

from ._activations import Activation, as_module, check_activation, fused_keywords
from ._norm import plan, synchronised
from ._norm.formulas import statistics_dtype
from ._shapes import check_channels
from ._tracing import needs_torchs_ops
from .functional import batch_norm, group_norm
from .layout import check_rank
from .modules import check_kind

__all__ = ["BatchNorm2d", "GroupNorm", "SyncBatchNorm"]

Layer = TypeVar("Layer", bound="_WithActivation")


class _WithActivation:
    """A mixin, so that each class's constructor ends in torch's."""

    _TORCH: ClassVar[type[nn.Module]]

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

    @classmethod
    def from_torch(
        cls: type[Layer],
        layer: nn.Module,
        *,
        activation: Activation = None,
        negative_slope: float = 0.01,
    ) -> Layer:
        """Converts torch's `layer`, copying its state."""
        check_kind(layer, cls._TORCH)
        check_activation(activation, negative_slope)
        ours: Layer = _copy_as(layer, cls)
        ours.activation, ours.negative_slope = activation, negative_slope
        return ours

    def to_torch(self: Any) -> nn.Module:
        """Converts to torch's layer, copying the state. An activation makes a Sequential."""
        norm = _copy_as(self, self._TORCH)
        del norm.activation, norm.negative_slope
        if self.activation is None:
            return norm
        activation = as_module(self.activation, self.negative_slope)
        return nn.Sequential(norm, activation).train(self.training)

    def _epilogue(self: Any, x: Tensor, channels: int, residual: Tensor | None) -> dict[str, Any]:
        """Checks x, which a norm without state could not, and returns the functions' keywords."""
        if not needs_torchs_ops(x):
            check_rank(x, "(N, H, W, C)")
            check_channels(x.shape, channels, (channels,))
        return fused_keywords(self, residual)

    def extra_repr(self) -> str:
        torchs = super().extra_repr()  # type: ignore[misc]
        own = f", activation={self.activation!r}" if self.activation else ""
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return f"{torchs}{own}{slope}"


class BatchNorm2d(_WithActivation, _BatchNorm):
    """`torch.nn.BatchNorm2d` on `nhwc_conv.batch_norm`. It also takes `activation=`."""

    _TORCH: ClassVar[type[nn.Module]] = nn.BatchNorm2d

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, fx.Proxy):
            # The layer stays whole in the graph, as torch's does, to count and to follow the mode.
            if self in list(x.tracer.root.modules())[1:]:
                return x.tracer.create_proxy("call_method", "_forward", (self, x, residual), {})
            if self.training:
                raise fx.proxy.TraceError("a batch norm in training must be traced as a submodule")
        return self._forward(x, residual)

    def _forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        options = self._epilogue(x, self.num_features, residual)
        momentum: Any = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # A tensor, since reading the count would synchronise.
                momentum = self.num_batches_tracked.to(statistics_dtype(x)).reciprocal()
        is_untracked = self.training and not self.track_running_stats
        running = (None, None) if is_untracked else (self.running_mean, self.running_var)
        training = self.training or (self.running_mean is None and self.running_var is None)
        return self._normalise(x, running, training, momentum, options)

    def _normalise(
        self, x: Tensor, running: Any, training: bool, momentum: Any, options: dict[str, Any]
    ) -> Tensor:
        mean, variance = running
        affine = self.weight, self.bias
        return batch_norm(x, mean, variance, *affine, training, momentum, self.eps, **options)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # `update_bn` finds only a `_BatchNorm`, but torch would also replace one with its own.
        if (
            not is_dynamo_compiling()
            and sys._getframe(1).f_code.co_name == "convert_sync_batchnorm"
        ):
            raise TypeError(
                "torch's SyncBatchNorm would take this layer's input for (N, C, H, W). Call "
                "nhwc_conv.SyncBatchNorm.convert_sync_batchnorm(model), which converts both kinds."
            )
        return super().named_children()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # Opacus knows batch norms only by their exact type, and hooks none that has no Parameter.
        if not is_dynamo_compiling() and "opacus" in sys.modules and _is_being_made_private():
            raise NotImplementedError(
                "A batch norm mixes samples, so it cannot be private. Use GroupNorm, or call "
                "nhwc_conv.freeze_norms(model) first."
            )
        return super().named_modules(*args, **kwargs)


class SyncBatchNorm(BatchNorm2d):
    """`BatchNorm2d`, whose statistics in training are those of all the processes' batches."""

    _TORCH: ClassVar[type[nn.Module]] = nn.SyncBatchNorm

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
            return nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        else:
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class GroupNorm(_WithActivation, nn.GroupNorm):
    """`torch.nn.GroupNorm` on `nhwc_conv.group_norm`. It also takes `activation=`."""

    _TORCH: ClassVar[type[nn.Module]] = nn.GroupNorm

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        options = self._epilogue(x, self.num_channels, residual)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps, **options)


def _copy_as(layer: nn.Module, kind: type) -> Any:
    group = getattr(layer, "process_group", None)
    twin = copy.deepcopy(layer, {id(group): group})  # A process group is shared, and not copied.
    twin.__class__ = kind
    return twin


def _is_being_made_private() -> bool:
    """Whether a constructor of one of Opacus's wrappers, or of its hooks, is on the stack."""
    return any(
        frame.f_code.co_name == "__init__"
        and frame.f_globals.get("__name__", "").startswith("opacus.grad_sample")
        for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
