"""Lets layers whose `forward` is a partial on the instance share a compiled graph.

Before torch 2.14, Dynamo guards such a `forward` by its identity, so every layer would use up one
of the eight recompilations. Its type is enough, since tracing it guards on what it binds.
"""

import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from typing import Any

from torch import nn


@cache
def guard_by_type(kind: type) -> None:
    """Applies to each `forward` of exactly this type."""

    def patch(dynamo: Any) -> None:
        by_identity = dynamo.guard_to_detect_forward_monkeypatching

        def guard(source: object, module: nn.Module) -> None:
            if not source or type(vars(module).get("forward")) is not kind:
                return by_identity(source, module)
            forward = dynamo.AttrSource(source, "forward")
            return dynamo.install_guard(forward.make_guard(dynamo.GuardBuilder.TYPE_MATCH))

        dynamo.guard_to_detect_forward_monkeypatching = guard

    after_import("torch._dynamo.variables.nn_module", patch)


def after_import(name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with a module once it is loaded. Importing Dynamo here would take seconds."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


class _Watcher:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        finders: list[Any] = sys.meta_path
        later = finders[finders.index(self) + 1 :]
        specs = (each.find_spec(name, *args) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs))
        load = spec.loader.exec_module

        def load_and_tell(module: Any) -> None:
            load(module)
            if module.__name__ == name:  # One loader may serve a whole archive.
                self._then(module)

        spec.loader.exec_module = load_and_tell
        return spec
