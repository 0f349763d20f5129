"""What a `forward` is traced on: proxies for its tensors, and copies of its modules.

Both refuse what a graph would get wrong, and the copies note which attributes were read.
"""

import copy
import operator
import sys
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from .audit import Audit, Untraceable, check_callable
from .classes import is_compiled, stock_class
from .conditions import MISSING, Conditions, describe, is_constant

IN_PLACE = "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"
_NEVER_NONE = set(dir(Tensor)) - {"grad", "grad_fn", "_base", "_grad"}


class Proxy(fx.Proxy):
    tracer: Any

    def __getattr__(self, name: str) -> Any:
        if name not in _NEVER_NONE and sys._getframe(1) in self.tracer.audit.frames:
            raise Untraceable(f"its forward asks a value for .{name}, which it may not have")
        return _Attribute(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, and would take a branch that no tensor does."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("abc", "typing") or frame.f_code is _IS_TENSOR:
            frame = frame.f_back
        tests = {"isinstance", "is_tensor"} & set(frame.f_code.co_names)
        if tests and frame in self.tracer.audit.frames:
            raise Untraceable("its forward tests the type of a value")
        return type(self)


class _Attribute(Proxy, fx.proxy.Attribute):
    pass


_IS_TENSOR = torch.is_tensor.__code__


def _record(function: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


# fx would record `a += b` as `a + b`, which aliases of `a` do not see.
for _name in IN_PLACE:
    setattr(Proxy, f"__{_name}__", _record(getattr(operator, _name)))


class Copies:
    """`root` is the copy of a module, with everything in it in one mode."""

    def __init__(
        self, module: nn.Module, training: bool, audit: Audit, conditions: Conditions
    ) -> None:
        self._audit, self._conditions = audit, conditions
        self._lent: list[tuple[str, Any, Any]] = []
        self.root = self._copy(module, "", training)

    def check_unchanged(self) -> None:
        for name, original, lent in self._lent:
            if describe(lent) != describe(original):
                raise Untraceable(f"its forward changes Python state: it alters {name}")

    def _copy(self, module: nn.Module, path: str, training: bool) -> nn.Module:
        source = nn.Module() if is_compiled(module) else module
        twin: nn.Module = object.__new__(_reporting(stock_class(source)))
        children = {
            name: None if child is None else self._copy(child, _join(path, name), training)
            for name, child in source._modules.items()
        }
        vars(twin).update(vars(source), training=training, _modules=children)
        vars(twin)["_origin"] = self, path, module
        return twin

    def read(self, twin: nn.Module, name: str, value: Any, reader: Any) -> Any:
        """What `reader` is to get of an attribute."""
        if reader not in self._audit.frames:
            return value
        _, path, module = vars(twin)["_origin"]
        defined = getattr(type(twin), name, None) if name not in vars(twin) else None
        if isinstance(defined, (FunctionType, property)):
            if isinstance(defined, FunctionType):
                check_callable(defined, name)
            return value

        if isinstance(value, fx.Proxy) or "_origin" in getattr(value, "__dict__", ()):
            # Not `getattr`, which gives proxies while fx is tracing.
            value_now = (vars(module) | module._parameters | module._buffers | module._modules)[
                name
            ]
        elif _is_data(value):
            value_now, value = value, copy.deepcopy(value)
            self._lent.append((name, value_now, value))
        else:
            check_callable(value_now := value, name)
        self._conditions.watch(path, module, **{name: value_now})
        if isinstance(value_now, (nn.ParameterList, nn.ParameterDict)):
            raise Untraceable(f"its forward uses {name}, which a graph cannot follow")
        return value


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return _is_data(list(value.items()))
    return all(map(_is_data, value)) if type(value) in (list, tuple) else is_constant(value)


@cache
def _reporting(stock: Any) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        if name == "__dict__":
            return object.__getattribute__(self, name)
        try:
            value = object.__getattribute__(self, name)
        except AttributeError:
            try:
                value = stock.__getattr__(self, name)
            except AttributeError:
                value = MISSING
        value = vars(self)["_origin"][0].read(self, name, value, sys._getframe(1))
        if value is MISSING:
            raise AttributeError(name)
        return value

    return type(stock.__name__, (stock,), {"__getattribute__": __getattribute__, "_stock": stock})
