"""Fixes the statistics of a torch model's batch norms."""

from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from gradops_utils.conversion import check_model, on_revert, twin_of

__all__ = ["freeze_norms"]

Model = TypeVar("Model", bound=nn.Module)

_TORCHS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def freeze_norms(model: Model) -> Model:
    """Has each batch norm in `model` keep to its running statistics, in place, and returns it.

    They stay frozen through `train()`, `update_bn` and `convert_sync_batchnorm`. Their state_dict
    keys stay too, and their weight and bias still train if they require gradients.
    """
    check_model(model)
    norms: Any = [
        m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_var is not None
    ]
    if any(nn.parameter.is_lazy(norm.running_var) for norm in norms):
        raise ValueError("model has lazy norms: call it once before freezing them")
    for norm in norms:
        norm.training, kind = False, type(norm)
        norm.__class__ = FrozenNorm if kind in _TORCHS else FrozenCustomNorm
        vars(norm)["_stock"] = kind
        if kind not in _TORCHS:
            norm._adopt(kind)
    return model


@on_revert
def _thaw(module: nn.Module) -> None:
    """The norm stays in eval mode, until the next `train()`."""
    if isinstance(module, FrozenNorm):
        vars(module).pop("_original", None)
        module.__class__ = vars(module).pop("_stock")


class FrozenNorm(_NormBase):
    """A frozen norm. It is no `_BatchNorm`: `update_bn` and SyncBatchNorm would act on one."""

    def forward(self, input: Tensor) -> Tensor:
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(input, *state, False, 0.0, self.eps)

    def train(self, mode: bool = True) -> "FrozenNorm":
        super().train(mode)
        self.training = False
        return self

    def _check_input_dim(self, input: Tensor) -> None:
        """Does nothing. The norm's former `forward` calls it, and a wrapper may have kept that."""


class FrozenCustomNorm(FrozenNorm):
    """A frozen subclass, such as timm's. Its code runs on a twin of the original class."""

    def _adopt(self, kind: type) -> None:
        vars(self)["_original"] = twin_of(self, kind)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._original).forward(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        original = self.__dict__.get("_original")
        return super().__getattr__(name) if original is None else getattr(original, name)

    def _get_name(self) -> str:
        return f"Frozen{type(self._original).__name__}"

    def __getstate__(self) -> dict[str, object]:
        return nn.Module.__getstate__(self) | {"_original": type(self._original)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._adopt(state["_original"])

    def _replicate_for_data_parallel(self) -> nn.Module:
        replica = nn.Module._replicate_for_data_parallel(self)
        replica._adopt(type(self._original))
        return replica
