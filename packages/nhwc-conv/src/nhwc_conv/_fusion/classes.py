"""Changes what a module does by changing its class, which keeps everything that it holds."""

from functools import cache, wraps
from typing import Any

import torch
from torch import fx, nn


def stock_class(module: nn.Module) -> Any:
    return getattr(type(module), "_stock", type(module))


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, (torch.jit.ScriptModule, fx.GraphModule))


def mix_in(mixin: type, module: nn.Module) -> None:
    module.__class__ = _mixed(mixin, stock_class(module))


@cache
def _mixed(mixin: Any, stock: Any) -> type:
    # Pickle could not find the new class by its name, so it is told how to make it again.
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (mixin, stock), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__doc__": stock.__doc__, "_stock": stock}
    if hasattr(mixin, "forward"):
        # Trainers read the signature to choose what to pass.
        members["forward"] = wraps(stock.forward)(lambda *a, **kw: mixin.forward(*a, **kw))
    return type(stock.__name__, (mixin, stock), members)


def _blank(mixin: Any, stock: Any) -> Any:
    """Pickles name this function and the mixins, so they must stay where they are."""
    return object.__new__(_mixed(mixin, stock))


class Pinned:
    """A batch norm that stays in eval mode."""

    def train(self, mode: bool = True) -> Any:
        return super().train(False)  # type: ignore[misc]
