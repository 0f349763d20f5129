"""Moves a model's recurrent layers onto our engines."""

from typing import TypeVar

from torch import nn

from gradops_utils.conversion import has_own, swap_class

from ._routing import Engine, check_engine
from .modules import COUNTERPARTS, Recurrent

__all__ = ["convert"]

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, engine: Engine | None = None) -> Model:
    """Swaps every LSTM, GRU and RNN of `model` in place, itself included, and returns it.

    Modules and Parameters stay the same objects, with their hooks, parametrizations and state_dict
    keys. A subclass with its own `forward` or `engine` is left alone.

    Args:
        engine: for all of them. By default new ones take "auto", and ours keep theirs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    if engine is not None:
        check_engine(engine)
    for module in model.modules():
        for stock, ours in COUNTERPARTS.items():
            if isinstance(module, stock) and not (
                hasattr(module, "engine") or has_own(module, stock, "forward")
            ):
                swap_class(module, stock, ours)
                vars(module).pop("_flat_weights", None)
                vars(module)["_flat_weight_refs"] = []
        if engine is not None and isinstance(module, Recurrent):
            module.engine = engine
    return model
