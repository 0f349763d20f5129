"""A fused model: a second object, of a subclass, on the very `__dict__` of the original."""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

from torch import fx, nn

from gradops_utils.conversion import on_revert, twin_of

from .capture import Capture, enter, with_own_code
from .report import FusionReport


class Fused:
    _stock: ClassVar[type]
    _original: ClassVar[weakref.ref[nn.Module]]
    _capture: ClassVar[Capture]

    def __init_subclass__(cls) -> None:
        """Skips the model's own hook, which would enter the subclass in its registries."""

    @property
    def fusion_report(self: Any) -> FusionReport:
        return self._capture.journal.report(self)

    def _unfused(self: Any) -> nn.Module:
        """The original, to which hooks may be bound. A slice or a replica gets a new twin."""
        original = type(self)._original()
        is_twin = original is not None and vars(original) is vars(self)
        return original if is_twin else twin_of(self, self._stock)

    __prepare_scriptable__ = _unfused

    @property  # A method would be hidden by the one that a converted layer has on its instance.
    def __reduce_ex__(self: Any) -> Callable[[object], tuple[Any, ...]]:
        """Pickles the original, whose class pickle can find and which can copy its state."""
        return lambda _: (_blank, (), {"model": self._unfused(), "engine": self._capture.engine})

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        function, args, state = self.__reduce_ex__(None)
        memo[id(self)] = result = function(*args)
        result.__setstate__(copy.deepcopy(state, memo))
        return result


def make_fused(model: nn.Module, engine: str) -> Any:
    original = model._unfused() if isinstance(model, Fused) else model
    return become_fused(_blank(), original, engine)


def become_fused(fused: nn.Module, model: nn.Module, engine: str) -> nn.Module:
    stock = type(model)
    # Transformers looks a model's class up by its full name.
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"_stock": stock, "_capture": Capture(fused, engine)}
    members["_original"] = weakref.ref(model)  # Dynamo's caches keep the class alive.
    for name in dir(stock):
        is_forward = name.split("_")[0] == "forward"
        if is_forward and inspect.isfunction(inspect.getattr_static(stock, name)):
            members[name] = _captured(stock, name)
    if "forward" in vars(model):  # An instance's own, as accelerate sets, hides the class's.
        members["__call__"] = _captured(stock, "__call__")
    if isinstance(model, fx.GraphModule):  # `recompile` writes the new code to the class.
        members["recompile"] = lambda self: self._unfused().recompile()
    object.__setattr__(fused, "__dict__", vars(model))
    object.__setattr__(fused, "__class__", type(stock.__name__, (Fused, stock), members))
    return fused


@on_revert
def _unfuse(module: nn.Module) -> None:
    if isinstance(module, Fused):
        object.__setattr__(module, "__class__", module._stock)


def _captured(stock: type, name: str) -> Callable[..., object]:
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        return enter(self, getattr(stock, name), args, kwargs)

    return wraps(getattr(stock, name))(with_own_code(method))  # Trainers read the signature.


class _Blank(nn.Module):
    """Stands for a fused model until its state has been read, which may refer to it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        become_fused(self, state["model"], state["engine"])


def _blank() -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_Blank)


class Recipe:
    """Pickles of format 1 name this class, which holds their engine."""
