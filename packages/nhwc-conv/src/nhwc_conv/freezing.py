"""Fixes the statistics of a torch model's batch norms."""

from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from gradops_utils.conversion import twin_of

__all__ = ["freeze_norms"]

Model = TypeVar("Model", bound=nn.Module)


def freeze_norms(model: Model) -> Model:
    """Has each batch norm in `model` keep to its running statistics, in place, and returns it.

    They stay frozen through `train()`, `update_bn` and `convert_sync_batchnorm`. Their state_dict
    keys stay too, and their weight and bias still train if they require gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    norms: Any = [
        m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_var is not None
    ]
    if any(nn.parameter.is_lazy(norm.running_var) for norm in norms):
        raise ValueError("model has lazy norms: call it once before freezing them")
    for norm in norms:
        norm.training, kind = False, type(norm)
        norm.__class__ = FrozenNorm
        norm._adopt(kind)
    return model


class FrozenNorm(_NormBase):
    """What a batch norm becomes. Tools reset or replace any that they recognise, so it is none.

    Its own class may do more, as timm's do, so an object of that class on the same `__dict__` runs.
    """

    def _adopt(self, kind: type) -> None:
        vars(self)["_original"] = twin_of(self, kind)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.forward(*args, **kwargs)  # type: ignore[union-attr]

    def train(self, mode: bool = True) -> "FrozenNorm":
        super().train(mode)
        self.training = False
        return self

    def _get_name(self) -> str:
        return f"Frozen{type(self._original).__name__}"

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | {"_original": type(self._original)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._adopt(state["_original"])

    def _replicate_for_data_parallel(self) -> Any:
        replica = nn.Module._replicate_for_data_parallel(self)
        replica._adopt(type(self._original))
        return replica
