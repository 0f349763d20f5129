"""Puts our layers in the place of a graph's chains."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from gradops_utils._torch_internals import dynamo
from gradops_utils.conv import guarded

from . import layers, layout
from .chains import CONVGRAD, Chain
from .nodes import argument, is_planar, name_of
from .norm_chains import NormChain, can_keep, find_norm_chains
from .report import Outcome

_LAYERS = {
    "conv2d": layers.conv2d,
    "conv_transpose2d": layers.conv_transpose2d,
    CONVGRAD: layers.converted_conv2d,
}
Found = list[tuple[Outcome, list[Node]]]
"""What became of each layer, and the graph's inputs that its weight comes from."""


def replace_chains(graph: Graph, chains: list[Chain], engine: str) -> Found:
    weights = [weights_of(chain) for chain in chains]
    for chain in chains:
        if len(chain.nodes) > 1:
            _fuse(chain, engine)
    convolutions = {chain.nodes[-1]: chain for chain in chains if chain.is_batched_2d}
    norms = {each.nodes[-1]: each for each in find_norm_chains(graph, convolutions, engine)}
    after, alone = _attach(list(norms.values()), convolutions)
    joins = _shared_joins(graph, norms.values())
    for each in norms.values():
        _fuse_norm(each)

    relaid, restored = layout.settle_formats(graph, convolutions.keys(), norms.keys())
    for last, chain in convolutions.items():
        is_certain = last not in relaid and last not in restored
        last.meta["has_own_format"] = is_certain and not is_planar(chain.nodes[0])
    for last in norms:
        x: Any = last.args[0]
        last.meta["has_own_format"] = x not in relaid and not is_planar(x)
    for chain in (each for each in chains if len(each.nodes) == 1):
        (conv,), output = chain.nodes, dynamo.example_of(chain.nodes[0])
        is_alone = conv in restored and relaid.isdisjoint(conv.all_input_nodes)
        is_between_contiguous = is_alone and is_planar(conv)
        if is_between_contiguous and engine == "auto" and not _repays_transposes(conv):
            del convolutions[conv]
            if (origin := restored.pop(conv)) is not None and name_of(conv) == CONVGRAD:
                conv.update_arg(len(conv.args) - 1, layout.real_format(origin))
        if conv in convolutions:
            _fuse(chain, engine)
        elif name_of(conv) != CONVGRAD and output.is_cpu and output.is_floating_point():
            conv.target = guarded.conv_transpose if "transpose" in name_of(conv) else guarded.conv
    layout.restore_formats(graph, relaid, restored)
    layout.skip_permutes(convolutions.keys() | norms.keys())
    for norm in norms:
        layout.transpose_once(norm)
    for join in joins:
        join.target = layers.cat
    copied = set(filter(is_planar, restored))

    def outcome(chain: Chain) -> Outcome:
        if (norm := after.get(chain.nodes[-1])) is None:
            return Outcome(str(chain), chain.obstacle, chain.nodes[-1] in copied)
        return Outcome(f"{chain} -> {norm}", None, norm.nodes[-1] in copied)

    return [*zip(map(outcome, chains), weights, strict=True)] + [
        (Outcome(str(each), None, each.nodes[-1] in copied), _state_of(each)) for each in alone
    ]


def join_prologues(graph: Graph) -> None:
    """Gives a batch norm to the plain convolution that comes next, if that alone reads it."""
    for norm in graph.find_nodes(op="call_function", target=layers.norm):
        conv = norm.next
        while conv.op == "placeholder" or conv.target is layers.with_contiguous_gradient:
            conv = conv.next
        if conv.target is not layers.conv2d or list(norm.users) != [conv]:
            continue
        has_epilogue = any(conv.kwargs[step] for step in ("norm", "residual", "relu"))
        is_plain = norm.kwargs["kind"] == "batch_norm" and norm.kwargs["residual"] is None
        is_only_input = "stays_nhwc" in norm.kwargs and len(conv.args) == 7
        if is_plain and is_only_input and not has_epilogue:
            conv.target = layers.norm_and_conv2d
            conv.meta["has_own_format"] = norm.meta["has_own_format"]
            conv.args = norm.args, norm.kwargs["epilogue"], *conv.args[1:]
            graph.erase_node(norm)


def weights_of(chain: Chain) -> list[Node]:
    return sources(argument(chain.nodes[0], 1, "weight"), least_rank=3)


def sources(node: Node, least_rank: int) -> list[Node]:
    """The graph's inputs that the node comes from, nearest first."""
    nodes = [node]
    for each in itertools.islice(nodes, 64):
        nodes += each.all_input_nodes
    inputs = [each for each in nodes if each.op == "placeholder"]
    return [each for each in inputs if getattr(dynamo.example_of(each), "ndim", 0) >= least_rank]


def _fuse(chain: Chain, engine: str) -> None:
    conv = chain.nodes[0]
    options = {**conv.kwargs, "engine": engine}
    if name_of(conv) != "conv_transpose2d":
        options |= {"norm": chain.norm, "residual": chain.residual, "relu": chain.relu}
    _merge(chain.nodes, _LAYERS[name_of(conv)], conv.args, options)


def _fuse_norm(chain: NormChain) -> None:
    epilogue = chain.epilogue or (None, 0.0)
    options = {"kind": chain.kind, "residual": chain.residual, "epilogue": epilogue}
    _merge(chain.nodes, layers.norm, chain.arguments, options)


def _merge(nodes: list[Node], layer: Any, args: Any, kwargs: Any) -> None:
    """Turns the last node into the layer's call, so that its users need no change."""
    last = nodes[-1]
    last.op, last.target, last.args, last.kwargs = "call_function", layer, args, kwargs
    for node in reversed(nodes[:-1]):
        node.graph.erase_node(node)
    layout.avoid_writing_to_view(last)


def _attach(
    norms: list[NormChain], convolutions: dict[Node, Chain]
) -> tuple[dict[Node, NormChain], list[NormChain]]:
    """The norms that continue a convolution's chain, by its last node, and then the others."""
    after, alone = {}, []
    for norm in norms:
        chain = convolutions.get(x := norm.arguments[0])
        if chain and len(x.users) == 1 and (norm.kind == "activation" or not chain.relu):
            after[x] = norm
        else:
            alone.append(norm)
    return after, alone


def _shared_joins(graph: Graph, norms: Iterable[NormChain]) -> list[Node]:
    """A DenseNet's norms each save a concatenation of the same few maps. They keep the maps."""
    joins = {n for n in graph.nodes if name_of(n) in ("cat", "concat") and "out" not in n.kwargs}
    return [
        node
        for node in joins & {each.arguments[0] for each in norms}
        if any(len(joins & part.users.keys()) > 1 for part in node.all_input_nodes)
        and can_keep(node.all_input_nodes, node)
    ]


def _state_of(chain: NormChain) -> list[Node]:
    return [each for each in chain.arguments[1:] if getattr(each, "op", None) == "placeholder"]


def _repays_transposes(conv: Node) -> bool:
    """Whether our kernel repays transposing both ways, on the CPU.

    A dense window does, and a single pixel has nothing to transpose.
    """
    x, weight = (dynamo.example_of(argument(conv, *k)) for k in enumerate(("input", "weight")))
    is_one_pixel = all(guard_or_false(size == 1) for size in x.shape[2:])
    return (
        name_of(conv) == "conv2d"
        and weight.is_cpu
        and (is_one_pixel or (weight.shape[1] >= 16 and weight.shape[2] > 1))
    )
