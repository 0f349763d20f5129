"""What `convert`, `conversion_report` and `revert` share.

A converted layer keeps its class, because other tools go by exact type. Our method goes on the
instance instead.
"""

import importlib
import inspect
import warnings
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ._torch_internals.forward_guard import guard_by_type
from ._torch_internals.instance_checks import let_dynamo_ask
from ._torch_internals.tracers import script_within

Model = TypeVar("Model", bound=nn.Module)
Twin = TypeVar("Twin")

_PACKAGES = {"aggregation", "convgrad", "cudnn_rnn", "nhwc_conv", "prodgrad"}

_STOCK: dict[type, type[nn.Module]] = {}
_undoers: list[Callable[[nn.Module], None]] = []


class ConversionWarning(UserWarning):
    """`convert` converted nothing, or `revert` left a layer. The model computes what it did."""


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
    Layers that torch has no class for stay, and a `ConversionWarning` names them.
    """
    check_model(model)
    for module in list(model.modules()):
        for undo in _undoers:
            undo(module)
    left = [
        f"{name or 'the model'} ({type(module).__name__})"
        for name, module in model.named_modules()
        if any(kind.__module__.partition(".")[0] in _PACKAGES for kind in type(module).__mro__)
    ]
    if left:
        message = (
            f"These layers' classes need gradops, so they were not reverted: {', '.join(left)}"
        )
        warnings.warn(message, ConversionWarning, stacklevel=2)
    return model


def on_revert(undo: Callable[[Any], None]) -> Callable[[Any], None]:
    """Has `revert` call `undo` with each module. It must leave alone those that are not its own."""
    _undoers.append(undo)
    return undo


class DropIn(ABCMeta):  # So that a user's subclass may be abstract too.
    """The type of a class such as `convgrad.Conv2d`, which constructs a converted layer of torch's.

    Such a class names that layer, as in `stock=nn.Conv2d`, and has every converted one for an
    instance. A user's subclass of it is an ordinary class.
    """

    def __new__(mcs, *args: Any, stock: Any = None, **options: Any) -> "DropIn":
        cls = super().__new__(mcs, *args, **options)
        if stock is not None:
            _STOCK[cls] = stock
        return cls

    def __instancecheck__(cls, instance: Any) -> bool:
        stock = _STOCK.get(cls)
        is_converted = stock is not None and isinstance(instance, stock) and was_set(instance)
        return is_converted or super().__instancecheck__(instance)


let_dynamo_ask(DropIn, "engine")


def become_stock(module: nn.Module) -> bool:
    """Gives a layer of a `DropIn` class torch's exact type, unless it is of a user's subclass."""
    stock = _STOCK.get(type(module))
    if stock is not None:
        module.__class__ = stock
    return stock is not None


class _Method(partial[Any]):
    """A function of ours, bound to one module in place of its class's method of that name."""

    __name__: str

    def replaced(self) -> Callable[..., Any]:
        (module,) = self.args
        return getattr(type(module), self.__name__).__get__(module)


def set_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Overrides a method on this one module, and on its copies, pickles and replicas."""
    for each, body in {name: function, **_COPIERS}.items():
        vars(module)[each] = _bound(module, each, body)


def method_of(module: nn.Module, name: str) -> Callable[..., Any] | None:
    """The function that `set_method` gave the module, even under a wrapper, or None."""
    method = vars(module).get(name)
    if method is not None:
        method = inspect.unwrap(method, stop=lambda each: isinstance(each, _Method))
    return method.func if isinstance(method, _Method) else None


def is_set_method(method: object) -> bool:
    """Whether `set_method` made this, so that it computes what the class's method does."""
    return isinstance(method, _Method)


def was_set(module: nn.Module) -> bool:
    """Whether `set_method` was called on the module, even if its method was later replaced."""
    return bool(_methods(module))


def drop_method(module: nn.Module, name: str) -> None:
    """Undoes `set_method`. Another's wrapper stays, and what it kept becomes the class's method."""
    for key, method in _methods(module).items():
        if key == name or key in _COPIERS:
            del vars(module)[key]
        elif method.__name__ == name:
            vars(module)[key] = method.replaced()
    wrapper = getattr(vars(module).get(name), "__dict__", {})
    if isinstance(wrapper.get("__wrapped__"), _Method):
        wrapper["__wrapped__"] = wrapper["__wrapped__"].replaced()


def _bound(module: nn.Module, name: str, function: Callable[..., Any]) -> _Method:
    script_within(_as_stock)
    guard_by_type(_Method)
    method = _Method(function, module)
    method.__name__ = name
    return method


def _methods(module: nn.Module) -> dict[str, _Method]:
    """Our methods by their attributes. Accelerate moves `forward` to another."""
    return {key: each for key, each in vars(module).items() if isinstance(each, _Method)}


@contextmanager
def _as_stock(model: nn.Module) -> Iterator[None]:
    """Hides our methods while TorchScript compiles the model, so that it reads those of torch."""
    hidden = [(vars(module), _methods(module)) for module in model.modules()]
    for attributes, methods in hidden:
        for key in methods:
            del attributes[key]
    try:
        yield
    finally:
        for attributes, methods in hidden:
            attributes.update(methods)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, whose methods must then be bound to the copy."""
    replica = type(module)._replicate_for_data_parallel(module)
    for key, method in _methods(module).items():
        vars(replica)[key] = _bound(replica, method.__name__, method.func)
    return replica


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Takes our methods out of the state, or `copy.copy` would leave them bound to the original."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, args, *rest = reduced
    methods = _methods(module)
    if rest and isinstance(rest[0], dict):
        rest[0] = {key: value for key, value in rest[0].items() if key not in methods}
    own = {key: (each.__name__, each.func) for key, each in methods.items() if key not in _COPIERS}
    return _rebuild, (make, args, own), *rest


def _rebuild(make: Callable[..., Model], args: Any, methods: dict[str, Any]) -> Model:
    """Pickles name this function."""
    module = make(*args)
    for key, (name, function) in (methods | {k: (k, f) for k, f in _COPIERS.items()}).items():
        vars(module)[key] = _bound(module, name, function)
    return module


_COPIERS: dict[str, Callable[..., Any]] = {
    "_replicate_for_data_parallel": _replicate,
    "__reduce_ex__": _reduce,
}


def twin_of(module: nn.Module, kind: type[Twin]) -> Twin:
    """An object of class `kind` that shares the module's `__dict__`, and so all its state."""
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _blank(kind: type[nn.Module], stock: type, ours: type) -> nn.Module:
    """Opens a pickle of format 1, whose converted subclass was a mix of `kind` and `ours`."""
    module = object.__new__(kind)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        engine = state.pop("engine", "auto")
        if issubclass(kind, nn.RNNBase):  # Format 1 left out this list, which torch reads.
            state["_flat_weights"] = [*map(state["_parameters"].get, state["_flat_weights_names"])]
        module.__setstate__(state)
        importlib.import_module(ours.__module__.partition(".")[0]).convert(module)
        vars(module)["engine"] = engine

    vars(module)["__setstate__"] = set_state
    return module
