"""Has a graph that runs op by op plan its layers once, and then only run them.

Dynamo has checked the graph's inputs. Given their symbolic sizes and torch's flags, each layer
therefore meets the same kinds of tensor in every run. So a run looks up one list of `Site`s.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, has_free_unbacked_symbols

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import is_checkpointing, is_plain_eager
from gradops_utils._torch_internals.dynamo import example_of
from gradops_utils.conv.geometry import Sides
from gradops_utils.plans import cached

from . import layers, sites
from .nodes import argument
from .sites import Site

_MOST_SCHEDULES = 64  # For each graph.
_STEPS = ("stride", 1), ("padding", 0), ("dilation", 1), ("groups", 1)

Call = tuple[sites.Layer, tuple[Any, ...]]
"""A layer's fixed options, and the arguments of its site."""


def add_sites(graph: Graph, engine: str) -> None:
    calls = {node: call for node in graph.nodes if (call := _as_call(node, engine))}
    if not calls:
        return
    start, inputs = next(n for n in graph.nodes if n.op != "placeholder"), []
    for node in graph.find_nodes(op="placeholder"):
        start.prepend(node)
        inputs.append(node)
    with graph.inserting_before(start):
        find = _schedules([layer for layer, _ in calls.values()])
        schedule = graph.call_function(find, _varying(inputs))
    for index, (node, (_, args)) in enumerate(calls.items()):
        sources = node.all_input_nodes
        with graph.inserting_before(node):
            site = graph.call_function(operator.getitem, (schedule, index))
        node.op, node.target, node.args, node.kwargs = "call_method", "run", (site, *args), {}
        for source in sources:
            if source.target is layers.with_contiguous_gradient and not source.users:
                graph.erase_node(source)


def _schedules(fixed: Sequence[sites.Layer]) -> Callable[..., Sequence[Site]]:
    on_ops = Plan([Site(layer.on_ops) for layer in fixed])

    def plan(tensors: Tensors, *_: object) -> Plan:
        return Plan([Site.unbound(each) for each in fixed]) if _is_direct(tensors) else on_ops

    look_up = cached(plan, _is_direct, _MOST_SCHEDULES)

    def find_sites(tensors: Tensors, *sizes: int) -> Sequence[Site]:
        return look_up(tensors, torch.is_grad_enabled(), sizes).options[0]

    return find_sites


def _is_direct(tensors: Tensors) -> bool:
    # A checkpoint's two runs must save the same tensors, and something may observe only one.
    return is_plain_eager(tensors) and not is_checkpointing()


def _varying(inputs: list[Node]) -> tuple[Any, ...]:
    """The symbolic tensors, after an image that stands for the device, and the symbolic sizes."""
    tensors = [node for node in inputs if isinstance(example_of(node), Tensor)]
    first = next((node for node in tensors if example_of(node).dim() == 4), None)
    symbolic = [node for node in tensors if has_free_symbols(example_of(node))]
    sizes = [node for node in inputs if isinstance(example_of(node), torch.SymInt)]
    return (first, *(node for node in symbolic if node is not first)), *sizes


def _as_call(node: Node, engine: str) -> Call | None:
    """None for other nodes, and for a layer whose options or sizes the graph computes."""
    options: Any = node.kwargs
    common = engine, options.get("stays_nhwc", False), node.meta.get("has_own_format", False)
    get = partial(argument, node)
    layer: sites.Layer
    if node.target is layers.norm:
        layer = sites.Norm(options["kind"], options["epilogue"], *common)
        args, fixed = (options["residual"], *node.args), _norm_options(node.args[1:], layer.kind)
    elif node.target is layers.norm_and_conv2d:
        first: Any = node.args[0]
        norm = sites.Norm("batch_norm", get(1, ""), engine, True, common[2])
        layer = sites.Pair(norm, sites.Conv(tuple(node.args[4:]), False, *common))
        args = first, _unwrapped(get(2, "")), get(3, "")
        fixed = _norm_options(first[1:], norm.kind)
    elif node.target is layers.conv2d or (
        node.target is layers.converted_conv2d and node.args[7] == "zeros"
    ):
        steps = [get(3 + k, *step) for k, step in enumerate(_STEPS)]
        if node.target is layers.converted_conv2d:
            steps[1] = Sides(steps[1])
        layer = sites.Conv(tuple(steps), options["relu"], *common)
        operands = get(0, "input"), _unwrapped(get(1, "weight")), get(2, "bias")
        args = *operands, options["norm"], options["residual"]
        fixed = [step[-1] for step in options["norm"] if step[0] == "norm"]
    else:
        return None
    values = [example_of(each) for each in node.all_input_nodes]
    has_known_sizes = not any(
        isinstance(t, Tensor) and has_free_unbacked_symbols(t) for t in values
    )
    return (layer, args) if has_known_sizes and not _has_nodes([fixed, *layer]) else None


def _norm_options(arguments: Sequence[Any], kind: str) -> Sequence[Any]:
    return layers.norm_operands(arguments, kind)[-1]


def _has_nodes(options: Any) -> bool:
    if isinstance(options, (tuple, list)):
        return any(map(_has_nodes, options))
    return isinstance(options, Node)


def _unwrapped(weight: Node) -> Any:
    """A site restores the format of its weight's gradient itself, and must save the Parameter."""
    return weight.args[0] if weight.target is layers.with_contiguous_gradient else weight
