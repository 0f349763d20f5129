"""Moves a model's convolutions onto convgrad by changing their class, which keeps all they hold."""

from functools import cache
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from gradops_utils.conv.engines import Engine, check_engine

from .modules import COUNTERPARTS

__all__ = ["convert"]

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, engine: Engine | None = None) -> Model:
    """Swaps every convolution of `model` in place, itself included, and returns it.

    Modules and Parameters stay the same objects, with their hooks, parametrizations and state_dict
    keys. A subclass with its own `forward`, `_conv_forward` or `engine` is left alone.

    Args:
        engine: for all the convolutions. By default new ones take "auto", and those that are
            already convgrad's keep theirs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    if engine is not None:
        check_engine(engine)
    module: Any
    for module in model.modules():
        stock = next((kind for kind in COUNTERPARTS if isinstance(module, kind)), None)
        if stock is None:
            continue
        if not isinstance(module, COUNTERPARTS[stock]):
            if _has_own_forward(module, stock) or _has_own_engine(module):
                continue
            _swap_class(module, stock)
        if engine is not None:
            module.engine = engine
    return model


def _has_own_forward(module: nn.Module, stock: type) -> bool:
    return any(
        name in vars(module) or getattr(type(module), name) is not getattr(stock, name)
        for name in ("forward", "_conv_forward")
    )


def _has_own_engine(module: nn.Module) -> bool:
    """A lazy module's may be from an earlier `convert`."""
    return hasattr(module, "engine") and not isinstance(module, LazyModuleMixin)


def _swap_class(module: Any, stock: type) -> None:
    kind: Any = type(module)
    if isinstance(module, LazyModuleMixin) and module.cls_to_become is not None:
        module.cls_to_become = _converted(cast(Any, module).cls_to_become, stock)
    elif parametrize.is_parametrized(module):
        # Its class was made for it, holds its properties, and gives way to its base on removal.
        module.__class__ = type(
            kind.__name__, (_converted(kind.__base__, stock),), dict(vars(kind))
        )
    else:
        module.__class__ = _converted(kind, stock)


@cache
def _converted(kind: Any, stock: Any) -> type:
    """A class that is both `kind`, a subclass of `stock`, and our version of `stock`."""
    if kind is stock:
        return COUNTERPARTS[stock]
    if issubclass(kind, COUNTERPARTS[stock]):
        return kind

    # Pickle could not find the new class by its name, so it is told how to make it again.
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        if type(self) is not converted:
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return _blank, (kind, stock), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__doc__": kind.__doc__}
    converted = type(kind.__name__, (kind, COUNTERPARTS[stock]), members)
    return converted


def _blank(kind: Any, stock: Any) -> Any:
    """Pickles name this function, so it must stay here."""
    return object.__new__(_converted(kind, stock))
