"""Finds conv -> norm -> add -> ReLU in a graph. All but the convolution may be missing."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrize

from .members import is_known, is_norm, is_relu, why_not_conv, why_not_norm
from .stand_ins import IN_PLACE

_ADDS = operator.add, torch.add, "add"
ADDS_IN_PLACE = operator.iadd, "add_"
_RELUS = F.relu, torch.relu, torch.relu_, "relu", "relu_"


@dataclass
class Chain:
    conv: fx.Node
    norm: fx.Node | None = None
    add: fx.Node | None = None
    relu: fx.Node | None = None
    obstacle: str | None = None
    """What cut it short, unless there was nothing more to fuse."""

    def nodes(self) -> list[fx.Node]:
        return [node for node in (self.conv, self.norm, self.add, self.relu) if node is not None]

    def overtaken(self) -> list[fx.Node]:
        """The fused call takes the place of the add, so these then run before the convolution."""
        between = _between(self.conv, self.add) if self.add is not None else []
        return [node for node in between if node is not self.norm]


def _between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    nodes, node = [], first
    while (node := node.next) is not last:
        nodes.append(node)
    return nodes


def find_chains(graph: fx.Graph, root: nn.Module, may_pin: bool) -> list[Chain]:
    """One for each call of a convolution, even if nothing can join it."""
    finder = _Finder(root, may_pin)
    return [finder.follow(n) for n in graph.nodes if isinstance(finder.module(n), nn.Conv2d)]


class _Finder:
    def __init__(self, root: nn.Module, may_pin: bool) -> None:
        self._root, self._may_pin = root, may_pin
        self._taken: set[fx.Node] = set()

    def module(self, node: fx.Node) -> Any:
        return self._root.get_submodule(str(node.target)) if node.op == "call_module" else None

    def follow(self, conv: fx.Node) -> Chain:
        chain = Chain(conv, obstacle=why_not_conv(self.module(conv)))
        if chain.obstacle is None and len(conv.args) != 1:
            chain.obstacle = "its input is passed by keyword"
        for extend in (self._take_norm, self._take_add, self._take_relu):
            last = chain.nodes()[-1]
            if chain.obstacle is None and len(last.users) == 1:
                extend(chain, last, next(iter(last.users)))
        last = chain.nodes()[-1]
        could_go_on = any(is_norm(self.module(user)) or self._is_relu(user) for user in last.users)
        if chain.obstacle is None and chain.relu is None and len(last.users) > 1 and could_go_on:
            chain.obstacle = "its output is also used elsewhere"
        return chain

    def _take_norm(self, chain: Chain, last: fx.Node, node: fx.Node) -> None:
        if is_norm(self.module(node)) and node.args == (last,) and not node.kwargs:
            reason = why_not_norm(self.module(node), self._may_pin)
            if reason is None and self._may_change_old_tensors(_between(last, node)):
                reason = "may change in place after the convolution"
            chain.norm, chain.obstacle = (None, f"its norm {reason}") if reason else (node, None)

    def _take_add(self, chain: Chain, last: fx.Node, node: fx.Node) -> None:
        is_sum = _calls(node, _ADDS) or (_calls(node, ADDS_IN_PLACE) and node.args[0] is last)
        is_of_two = len(node.all_input_nodes) == len(node.args) == 2 and not node.kwargs
        if not is_sum or not is_of_two or node in self._taken:
            return
        chain.add = node
        overtaken = chain.overtaken()
        # A parametrization, like the spectral norm, can have state that each call moves on.
        repeats = any(self.module(other) is self.module(chain.conv) for other in overtaken)
        has_state = parametrize.is_parametrized(self.module(chain.conv))
        if (repeats and has_state) or self._may_change_old_tensors(overtaken):
            chain.add, chain.obstacle = None, "its input may change in place before the add"
        else:
            self._taken.add(node)

    def _take_relu(self, chain: Chain, last: fx.Node, node: fx.Node) -> None:
        if self._is_relu(node) and node.args[:1] == (last,):
            chain.relu = node

    def _is_relu(self, node: fx.Node) -> bool:
        return _calls(node, _RELUS) or is_relu(self.module(node))

    def _may_change_old_tensors(self, nodes: list[fx.Node]) -> bool:
        for node in nodes:
            first: Any = next(iter(node.all_input_nodes), None)
            maker = self.module(first) if first in nodes else None
            is_new = isinstance(maker, nn.Conv2d) or is_norm(maker)
            if is_opaque(node, self.module(node)) or "out" in node.kwargs:
                return True
            if is_in_place(node, self.module(node)) and not is_new:
                return True
        return False


def name_of(node: fx.Node) -> str:
    """That of the function or the method that it calls, if it does."""
    is_call = node.op in ("call_function", "call_method")
    return str(getattr(node.target, "__name__", node.target)) if is_call else ""


def is_in_place(node: fx.Node, module: nn.Module | None) -> bool:
    """Whether it changes its first tensor."""
    name = name_of(node)
    is_flagged = getattr(module, "inplace", False) or node.kwargs.get("inplace", False)
    return bool(is_flagged) or name.endswith("_") or name in (*IN_PLACE, "setitem")


def _calls(node: fx.Node, targets: tuple[Any, ...]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def is_opaque(node: fx.Node, module: nn.Module | None) -> bool:
    """Whether it runs code that is neither torch's nor in the graph."""
    if module is not None:
        return not is_known(module)
    if node.op != "call_function":
        return False
    home = (getattr(node.target, "__module__", None) or "torch").split(".")[0]
    return home not in ("torch", "_operator", "builtins", "math")
