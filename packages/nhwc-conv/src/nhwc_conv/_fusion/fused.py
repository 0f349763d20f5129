"""A fused model: a second object, of a subclass, on the very `__dict__` of the original."""

import copy
import inspect
from functools import wraps
from typing import Any, ClassVar

from torch import fx, nn

from gradops_utils.conversion import twin_of

from .capture import Capture, enter, with_own_code
from .report import FusionReport


class Fused:
    _stock: ClassVar[Any]
    _capture: ClassVar[Capture]

    @property
    def fusion_report(self: Any) -> FusionReport:
        return self._capture.journal.report(self)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """The original's class knows how to copy its state, and pickle can find that class."""
        return _blank, (), {"model": twin_of(self, self._stock), "engine": self._capture.engine}

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        function, args, state = self.__reduce_ex__(None)
        memo[id(self)] = result = function(*args)
        result.__setstate__(copy.deepcopy(state, memo))
        return result


def make_fused(model: nn.Module, engine: str) -> Any:
    return become_fused(twin_of(model, nn.Module), model, engine)


def become_fused(fused: Any, model: Any, engine: str) -> Any:
    stock = getattr(type(model), "_stock", type(model))
    members = {"__doc__": stock.__doc__, "_stock": stock, "_capture": Capture(fused, engine)}
    for name in dir(stock):
        if name.partition("_")[0] == "forward" and inspect.isfunction(
            inspect.getattr_static(stock, name)
        ):
            members[name] = _captured(stock, name)
    if isinstance(model, fx.GraphModule):  # It writes a new graph's code to its class.
        members["recompile"] = lambda self: twin_of(self, stock).recompile()
    object.__setattr__(fused, "__dict__", vars(model))
    object.__setattr__(fused, "__class__", type(stock.__name__, (Fused, stock), members))
    return fused


def _captured(stock: Any, name: str) -> Any:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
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
    """In a pickle of format 1, it has the engine."""
