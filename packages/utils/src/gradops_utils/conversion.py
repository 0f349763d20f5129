"""What `convert`, `conversion_report` and `revert` share.

A converted layer keeps its class, because other tools go by exact type. Our method goes on the
instance instead.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

Model = TypeVar("Model", bound=nn.Module)
Twin = TypeVar("Twin")

_REPLICATE = "_replicate_for_data_parallel"
_undoers: list[Callable[[nn.Module], None]] = []


class ConversionWarning(UserWarning):
    """`convert` found nothing to convert. The model still computes what it did."""


@dataclass
class ConversionReport:
    """What became of a model's layers of one package's kind, by their names."""

    converted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """For a layer that still runs torch's code, why."""

    def __str__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} of {len(self.converted) + len(self.skipped)} layers."
        ]
        lines += [f"Skipped: {name or 'the model'}: {why}" for name, why in self.skipped.items()]
        return "\n".join(lines)

    def warn_if_empty(self, kind: str) -> None:
        """Warns the caller of `convert`. `kind` names the layers that it looked for."""
        if not self.converted:
            why = self if self.skipped else f"Converted nothing: the model has no {kind}."
            warnings.warn(str(why), ConversionWarning, stacklevel=3)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")


def revert(model: Model) -> Model:
    """Makes `model` a stock model again, in place, and returns it. Its Parameters stay.

    It undoes the work of every gradops package, so a pickle of the result needs none of them.
    """
    check_model(model)
    for module in list(model.modules()):
        for undo in _undoers:
            undo(module)
    return model


def on_revert(undo: Callable[[Any], None]) -> Callable[[Any], None]:
    """Has `revert` call `undo` with each module. It must leave alone those that are not its own."""
    _undoers.append(undo)
    return undo


def set_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Overrides a method on this one module. Unlike a bound method, a partial can be pickled."""
    vars(module).update({name: partial(function, module), _REPLICATE: partial(_replicate, module)})


def method_of(module: nn.Module, name: str) -> Callable[..., Any] | None:
    """The function that `set_method` gave the module, or None."""
    method = vars(module).get(name)
    return method.func if isinstance(method, partial) else None


def drop_method(module: nn.Module, name: str) -> None:
    vars(module).pop(name, None)
    vars(module).pop(_REPLICATE, None)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, whose methods must then be bound to the copy."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, each in vars(module).items():
        if type(each) is partial and len(each.args) == 1 and each.args[0] is module:
            vars(replica)[name] = partial(each.func, replica, **each.keywords)
    return replica


def has_own(module: nn.Module, stock: type, *methods: str) -> bool:
    """Whether the module, or its class, overrides any of these methods of `stock`."""
    return any(
        name in vars(module) or getattr(type(module), name) is not getattr(stock, name)
        for name in methods
    )


def swap_class(module: nn.Module, stock: type, ours: type) -> None:
    """Gives `module`, an instance of `stock`, a class in which `ours` replaces `stock`."""
    kind: Any = type(module)
    if parametrize.is_parametrized(module):
        # parametrize made this class for the module, and swaps it for its base on removal.
        base = converted_class(kind.__base__, stock, ours)
        module.__class__ = type(kind.__name__, (base,), dict(vars(kind)))
    else:
        module.__class__ = converted_class(kind, stock, ours)


def twin_of(module: nn.Module, kind: type[Twin]) -> Twin:
    """An object of class `kind` that shares the module's `__dict__`, and so all its state."""
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


@cache
def converted_class(kind: type, stock: type, ours: type) -> type:
    """A class that is both `kind`, a subclass of `stock`, and `ours`."""
    if kind is stock:
        return ours
    if issubclass(kind, ours):
        return kind

    # Pickle could not find the new class by its name, so it is told how to make it again.
    def reduce(self: nn.Module, protocol: int) -> object:
        if type(self) is not converted:
            return object.__reduce_ex__(self, protocol)
        return _blank, (kind, stock, ours), self.__getstate__()

    # Ours must come before the stock class, and otherwise as late as it can.
    bases = (kind, ours) if issubclass(ours, stock) else (ours, kind)
    converted = type(kind.__name__, bases, {"__reduce_ex__": reduce, "__doc__": kind.__doc__})
    return converted


def _blank(kind: type, stock: type, ours: type) -> object:
    """Pickles name this function, so it must stay here."""
    return object.__new__(converted_class(kind, stock, ours))
