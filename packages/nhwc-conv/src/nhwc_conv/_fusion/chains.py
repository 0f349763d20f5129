"""Finds conv -> norm -> add -> ReLU in a graph. All but the convolution may be missing."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .members import is_known, is_norm, is_relu, why_not_conv, why_not_norm
from .tracing import IN_PLACE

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
        nodes, node = [], self.conv
        while self.add is not None and (node := node.next) is not self.add:
            nodes.append(node)
        return [node for node in nodes if node is not self.norm]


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
            chain.norm, chain.obstacle = (None, f"its norm {reason}") if reason else (node, None)

    def _take_add(self, chain: Chain, last: fx.Node, node: fx.Node) -> None:
        is_sum = _calls(node, _ADDS) or (_calls(node, ADDS_IN_PLACE) and node.args[0] is last)
        is_of_two = len(node.all_input_nodes) == len(node.args) == 2 and not node.kwargs
        if not is_sum or not is_of_two or node in self._taken:
            return
        chain.add = node
        overtaken = chain.overtaken()
        if any(self._may_change_old_tensors(other, overtaken) for other in overtaken):
            chain.add, chain.obstacle = None, "its input may change in place before the add"
        else:
            self._taken.add(node)

    def _take_relu(self, chain: Chain, last: fx.Node, node: fx.Node) -> None:
        if self._is_relu(node) and node.args[:1] == (last,):
            chain.relu = node

    def _is_relu(self, node: fx.Node) -> bool:
        return _calls(node, _RELUS) or is_relu(self.module(node))

    def _may_change_old_tensors(self, node: fx.Node, recent: list[fx.Node]) -> bool:
        if is_opaque(node, self.module(node)) or "out" in node.kwargs:
            return True
        name = node.target if isinstance(node.target, str) else node.target.__name__
        is_in_place = (
            getattr(self.module(node), "inplace", False)
            or node.kwargs.get("inplace", False)
            or (
                node.op.startswith("call_")
                and (name.endswith("_") or name in (*IN_PLACE, "setitem"))
            )
        )
        first: Any = next(iter(node.all_input_nodes), None)
        maker = self.module(first) if first in recent else None
        return bool(is_in_place) and not (isinstance(maker, nn.Conv2d) or is_norm(maker))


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
