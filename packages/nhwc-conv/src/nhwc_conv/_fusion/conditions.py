"""What a trace took for granted, and whether that still holds. Dynamo can trace the checks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradops_utils._torch_internals import has_global_hooks, has_hooks

from .classes import stock_class

MISSING = "<missing>"


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def describe(value: Any) -> Any:
    """All that traced code could have made of an attribute's value, as a copy to compare with."""
    if isinstance(value, nn.Module):
        return stock_class(value)
    if isinstance(value, Tensor):
        return Tensor
    if type(value) is dict:
        return dict, describe(list(value.items()))
    if type(value) in (list, tuple):
        return type(value), [describe(item) for item in value]
    return type(value), value


@dataclass
class _Watch:
    path: tuple[str, ...]
    kind: type
    children: list[tuple[str, Any]]
    attributes: dict[str, Any] = field(default_factory=dict)
    may_have_hooks: bool = True

    def holds(self, root: Any) -> bool:
        module = root
        for name in self.path:
            module = module._modules.get(name)
            if module is None:
                return False
        if stock_class(module) is not self.kind or self.children != _children(module):
            return False
        for name, description in self.attributes.items():
            if describe(getattr(module, name, MISSING)) != description:
                return False
        return self.may_have_hooks or not has_hooks(module)


def _children(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, describe(child)) for name, child in module._modules.items()]


class Conditions:
    """It holds no module, so that replicas can share it. Paths start at the traced one."""

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.needs_tensors = False
        self._watches: dict[str, _Watch] = {}
        self._globals: list[tuple[dict[str, Any], str, Any]] = []

    def watch(self, path: str, module: nn.Module, **attributes: Any) -> None:
        """Its class, those of its children, and these values of its attributes."""
        if path not in self._watches:
            names = tuple(filter(None, path.split(".")))
            self._watches[path] = _Watch(names, stock_class(module), _children(module))
            # A container's items are reached without reading any attribute.
            for name, child in module.named_children():
                if isinstance(child, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
                    self.watch(".".join([*names, name]), child)
        for name, value in attributes.items():
            self._watches[path].attributes.setdefault(name, describe(value))

    def forbid_hooks(self, path: str, module: nn.Module) -> None:
        self.watch(path, module)
        self._watches[path].may_have_hooks = False

    def watch_global(self, names: dict[str, Any], name: str) -> None:
        if type(names[name]) is not torch.dtype or names is not vars(torch):
            self._globals.append((names, name, describe(names[name])))

    def hold(self, root: nn.Module, args: Sequence[Any]) -> bool:
        if len(args) != self.arguments or has_global_hooks():
            return False
        if self.needs_tensors and not all(isinstance(arg, Tensor) for arg in args):
            return False
        if any(describe(names.get(name, MISSING)) != was for names, name, was in self._globals):
            return False
        return all(watch.holds(root) for watch in self._watches.values())
