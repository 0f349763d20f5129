"""Finds norm -> add -> activation, for the norms that no convolution has taken in.

An activation straight after a convolution is such a chain too, with no norm.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from gradops_utils._torch_internals.dynamo import example_of
from gradops_utils.arguments import KERNEL_DTYPES

from .._activations import Epilogue
from . import layers
from .chains import (
    ADDS,
    CONVOLUTIONS,
    is_alike,
    is_flat,
    norm_state,
    operands_may_change,
    other_operand,
)
from .nodes import argument, has_usual_format, is_planar, name_of, storages, written_storages

_SAVE_THEIR_INPUT = {*CONVOLUTIONS, "batch_norm", "group_norm"}
_FUSED = layers.conv2d, layers.converted_conv2d


@dataclass
class NormChain:
    nodes: list[Node]
    kind: str
    """Its first function: batch_norm, group_norm, or any activation."""

    arguments: tuple[Any, ...]
    """The norm's, in the order of `torch.nn.functional`. The first is its input."""

    residual: Node | None = None
    epilogue: Epilogue | None = None

    @property
    def finds_statistics(self) -> bool:
        return self.kind == "group_norm" or (self.kind == "batch_norm" and bool(self.arguments[5]))

    def __str__(self) -> str:
        steps = {"norm": self.kind != "activation", "add": self.residual is not None}
        names = [step for step, is_present in steps.items() if is_present]
        return " -> ".join([*names, *(self.epilogue or ())[:1]])


def find_norm_chains(graph: Graph, convolutions: Container[Node], engine: str) -> list[NormChain]:
    """`convolutions` are our layers. An add joins only the first chain that reaches it."""
    chains, taken = list[NormChain](), set[Node]()
    for node in graph.nodes:
        chain = None if node in taken else _started(node, convolutions)
        while chain and chain.epilogue is None and (longer := _extended(chain, taken)):
            chain = longer
        is_possible = chain and _keeps_precision(chain) and not _may_have_one_value(chain)
        if chain and is_possible and _is_worthwhile(chain, convolutions, engine):
            taken.update(chain.nodes)
            chains.append(chain)
    return chains


def _started(node: Node, convolutions: Container[Node]) -> NormChain | None:
    name, x = name_of(node), argument(node, 0, "input")
    value = example_of(x)
    is_image = isinstance(value, Tensor) and value.dim() == 4 and value.dtype in KERNEL_DTYPES
    if not (is_image and isinstance(example_of(node), Tensor) and has_usual_format(node)):
        return None
    if name == "batch_norm":
        state = norm_state(node)
        if not (is_flat(state) and _has_clear_format(x)):
            return None
        options = (5, "training", False), (6, "momentum", 0.1), (7, "eps", 1e-5)
        return NormChain([node], name, (x, *state, *(argument(node, *k) for k in options)))
    if name == "group_norm":
        # The CPU's keeps channels_last. Under an outer compilation, torch 2.14 predicts otherwise.
        if value.is_cpu and is_planar(node) != is_planar(x):
            return None
        options = (1, "num_groups", None), (2, "weight", None), (3, "bias", None), (4, "eps", 1e-5)  # type: ignore[assignment]
        return NormChain([node], name, (x, *(argument(node, *k) for k in options)))
    if x in convolutions and len(x.users) == 1 and (epilogue := _epilogue_of(node)):
        return NormChain([node], "activation", (x,), epilogue=epilogue)
    return None


def _has_clear_format(x: Node) -> bool:
    """Dynamo mispredicts a batch norm's format if x only resembles channels_last, as slices may."""
    value = example_of(x)
    return is_planar(x) or all(
        guard_or_false(value.stride(outer) >= value.stride(inner) * value.shape[inner])
        for inner, outer in pairwise((1, 3, 2, 0))
    )


def _extended(chain: NormChain, taken: set[Node]) -> NormChain | None:
    last = chain.nodes[-1]
    if len(last.users) != 1 or (node := next(iter(last.users))) in taken:
        return None
    longer = replace(chain, nodes=[*chain.nodes, node], epilogue=_epilogue_of(node))
    if longer.epilogue is None:
        is_add = name_of(node) in ADDS and chain.residual is None
        longer.residual = other_operand(node, last) if is_add else None
        x, residual = example_of(chain.arguments[0]), example_of(longer.residual)
        if residual is None or not is_alike(residual, x, example_of(last)):
            return None
    elif chain.residual is not None and not can_keep([chain.residual], node):
        return None  # The activation's derivative would read it.
    return None if operands_may_change(longer.nodes) or _is_update_seen(longer) else longer


def _epilogue_of(node: Node) -> Epilogue | None:
    name = name_of(node).rstrip("_")
    if len(node.all_input_nodes) != 1 or "out" in node.kwargs:
        return None
    if name == "hardtanh":
        limits = argument(node, 1, "min_val", -1), argument(node, 2, "max_val", 1)
        return ("relu6", 0.0) if limits == (0, 6) else None
    if name == "gelu":
        return "gelu_tanh" if argument(node, 1, "approximate") == "tanh" else name, 0.0
    if name == "leaky_relu":
        return name, argument(node, 1, "negative_slope", 0.01)
    return (name, 0.0) if name in ("relu", "relu6", "silu", "hardswish") else None


def _is_worthwhile(chain: NormChain, convolutions: Container[Node], engine: str) -> bool:
    """Whether our op makes fewer passes than torch's, or keeps less for the backward pass."""
    x, output = chain.arguments[0], example_of(chain.nodes[-1])
    if engine == "torch" or not (output.is_cpu or output.is_cuda):
        return False
    if output.is_cuda and engine == "auto":  # Its threads read adjacent channels.
        return len(chain.nodes) > 1 and (x in convolutions or not is_planar(x))
    return len(chain.nodes) > 1 or output.requires_grad or chain.finds_statistics


def _may_have_one_value(chain: NormChain) -> bool:
    """Our norms refuse the statistics of one value, but torch's builtins do not.

    Dynamo never makes a size of 1 symbolic, so every graph of this call agrees.
    """
    batch, _, *size = example_of(chain.arguments[0]).shape
    return chain.finds_statistics and all(guard_or_false(n == 1) for n in (batch, *size))


def _keeps_precision(chain: NormChain) -> bool:
    """Autocast may widen a norm's result. Ours is not, so every user must round it again."""
    dtype, last = example_of(chain.arguments[0]).dtype, chain.nodes[-1]
    rounds = (name_of(u) in CONVOLUTIONS and example_of(u).dtype == dtype for u in last.users)
    return example_of(last).dtype == dtype or all(rounds)


def _is_update_seen(chain: NormChain) -> bool:
    """Whether a node reads the running statistics before the fused call would update them."""
    if chain.kind != "batch_norm" or not chain.arguments[5]:
        return False
    running = storages(chain.arguments[1:3])
    for node in _after(chain.nodes[0]):
        if node is chain.nodes[-1]:
            return False
        if running & storages(node.all_input_nodes):
            return True
    return False


def can_keep(tensors: list[Node], start: Node) -> bool:
    """Whether the tensors stay unchanged from `start` on, so that our op may save them.

    The caller is free to change the graph's inputs and outputs, unless another op saves them.
    """
    if not example_of(start).requires_grad:
        return True
    graph = start.graph
    if any(name_of(node) == "_enter_inference_mode" for node in graph.nodes):
        return False  # Its results cannot be saved, and their examples do not show it.
    ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    if storages(ends) & storages(each for each in tensors if not _is_saved(each)):
        return False
    later = (node for node in _after(start) if node.target not in _FUSED)
    return storages(tensors).isdisjoint(written_storages(later))


def _is_saved(node: Node) -> bool:
    return any(
        (name_of(user) in _SAVE_THEIR_INPUT or user.target in _FUSED)
        and argument(user, 0, "input") is node
        and example_of(user).requires_grad
        for user in node.users
    )


def _after(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "output":
        yield node
