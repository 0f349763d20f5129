"""Patches a part of torch once it is loaded. Importing Dynamo would take seconds."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def after_import(name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with the module of that name: now if it is loaded, and otherwise when it is."""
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
