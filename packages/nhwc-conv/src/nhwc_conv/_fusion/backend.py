"""The Dynamo backend, which puts our layers in the place of a graph's chains."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from gradops_utils._torch_internals import dynamo
from gradops_utils.conv import guarded

from . import layers, layout
from .chains import CONVGRAD, Chain, find_chains
from .nodes import argument, is_planar, name_of
from .norm_chains import NormChain, changes_later, find_norm_chains
from .recompute import with_recipes
from .report import Journal, Outcome
from .rollback import changed_inputs, with_modes_restored, with_rollback

_LAYERS = {
    "conv2d": layers.conv2d,
    "conv_transpose2d": layers.conv_transpose2d,
    CONVGRAD: layers.converted_conv2d,
}

# Checks leave these behind unused, where they would count as users of a tensor.
_ONLY_READ = "size", "dim", "stride", "getitem", "getattr"

# After one of these, the example of a tensor no longer has the shape that it had before.
_RESHAPE_IN_PLACE = "t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_"

Found = list[tuple[Outcome, list[Node]]]
"""What became of each layer, and the graph's inputs that its weight comes from."""


@dataclass(eq=False)
class Backend:
    engine: str
    journal: Journal
    compiler: dynamo.Backend | None = None
    """Compiles the rewritten graph. Without a compiler, the graph runs op by op."""

    def __call__(self, module: GraphModule, inputs: list[object]) -> Callable[..., object]:
        graph_inputs = {node: k for k, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        is_plain = all(dynamo.is_plain_tensor(t) for t in inputs if isinstance(t, Tensor))
        needs_rollback = self.compiler is None and dynamo.defers_writes()
        changed = changed_inputs(module.graph) if needs_rollback else []
        found = self._rewrite(module, None if is_plain else "its graph has a tensor subclass")
        places = [(each, [graph_inputs[node] for node in nodes]) for each, nodes in found]
        graph_break = dynamo.graph_break_of(module)
        if self.compiler is None:
            has_norms = any(
                node.target in (layers.norm, layers.norm_and_conv2d) for node in module.graph.nodes
            )
            compiled = with_modes_restored(
                with_recipes(module.forward) if has_norms else module.forward
            )
        else:
            compiled = self.compiler(module, inputs)

        def run(*args: object) -> object:
            self.journal.note(places, args, graph_break)
            return compiled(*args)

        return with_rollback(run, changed) if needs_rollback else run

    def _rewrite(self, module: GraphModule, veto: str | None) -> Found:
        graph, found = module.graph, self._rewrite_checkpoints(module, veto)
        for node in reversed(graph.nodes):
            if not node.users and name_of(node) in _ONLY_READ:
                graph.erase_node(node)
        if any(name_of(node) in _RESHAPE_IN_PLACE for node in graph.nodes):
            veto = "its graph reshapes a tensor in place"
        chains = find_chains(graph, is_cut=dynamo.graph_break_of(module) is not None)
        weights = [_sources(argument(chain.nodes[0], 1, "weight")) for chain in chains]
        if veto:
            found += [(Outcome("conv", veto), each) for each in weights]
        else:
            found += self._replace(graph, chains, weights)
        graph.lint()
        dynamo.recompile(module)
        return found

    def _rewrite_checkpoints(self, module: GraphModule, veto: str | None) -> Found:
        """Rewrites each checkpoint's graph. With no compiler, it becomes a real checkpoint."""
        found = []
        for node in module.graph.find_nodes(op="call_function", target=dynamo.CHECKPOINT):
            body, *arguments = node.args
            inner = getattr(module, body.target)
            outer = dict(zip(inner.graph.find_nodes(op="placeholder"), arguments, strict=True))
            for placeholder, each in outer.items():
                dynamo.bind_input(placeholder, each)
            context = inner.meta.get("_checkpoint_context_fn")
            own_veto = "a checkpoint's policy looks at its ops" if context else veto
            for outcome, nodes in self._rewrite(inner, own_veto):
                found.append((outcome, [each for k in nodes for each in _sources(outer[k], 1)]))
            if self.compiler is None:
                is_state = [dynamo.is_module_state(each) for each in arguments]
                node.target, node.args = layers.checkpointed, (body, is_state, *arguments)
                node.kwargs = node.kwargs | ({"context_fn": context} if context else {})
        return found

    def _replace(self, graph: Graph, chains: list[Chain], weights: list[list[Node]]) -> Found:
        for chain in chains:
            if len(chain.nodes) > 1:
                self._fuse(chain)
        ours = {chain.nodes[-1]: chain for chain in chains if chain.is_batched_2d}
        norms = find_norm_chains(graph, ours, self.engine)
        after, alone = _attach(norms, ours)
        for each in norms:
            _fuse_norm(each)
        ends = {each.nodes[-1] for each in norms}
        relaid, restored = layout.settle_formats(graph, ours.keys(), ends)
        for chain in (each for each in chains if len(each.nodes) == 1):
            (conv,), output = chain.nodes, dynamo.example_of(chain.nodes[0])
            is_alone = conv in restored and relaid.isdisjoint(conv.all_input_nodes)
            is_between_contiguous = is_alone and is_planar(conv)
            if is_between_contiguous and self.engine == "auto" and not _repays_transposes(conv):
                del ours[conv]
                if (origin := restored.pop(conv)) is not None and name_of(conv) == CONVGRAD:
                    conv.update_arg(len(conv.args) - 1, layout.real_format(origin))
            if conv in ours:
                self._fuse(chain)
            elif name_of(conv) != CONVGRAD and output.is_cpu and output.is_floating_point():
                conv.target = (
                    guarded.conv_transpose if "transpose" in name_of(conv) else guarded.conv
                )
        layout.restore_formats(graph, relaid, restored)
        layout.skip_permutes(ours.keys() | ends)
        _recompute_joins(graph, ends)
        copied = set(filter(is_planar, restored))
        if self.compiler is None:
            _join_prologues(ends)

        def outcome(chain: Chain) -> Outcome:
            if (norm := after.get(chain.nodes[-1])) is None:
                return Outcome(str(chain), chain.obstacle, chain.nodes[-1] in copied)
            return Outcome(f"{chain} -> {norm}", None, norm.nodes[-1] in copied)

        return [*zip(map(outcome, chains), weights, strict=True)] + [
            (Outcome(str(each), None, each.nodes[-1] in copied), _state_of(each)) for each in alone
        ]

    def _fuse(self, chain: Chain) -> None:
        """Turns the chain's last node into the fused call, so that its users need no change."""
        conv, last = chain.nodes[0], chain.nodes[-1]
        options = {**conv.kwargs, "engine": self.engine}
        if name_of(conv) != "conv_transpose2d":
            options |= {"norm": chain.norm, "residual": chain.residual, "relu": chain.relu}
        last.op, last.target = "call_function", _LAYERS[name_of(conv)]
        last.args, last.kwargs = conv.args, options
        for node in reversed(chain.nodes[:-1]):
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


def _fuse_norm(chain: NormChain) -> None:
    last = chain.nodes[-1]
    last.op, last.target, last.args = "call_function", layers.norm, chain.arguments
    last.kwargs = {
        "kind": chain.kind,
        "residual": chain.residual,
        "epilogue": chain.epilogue or (None, 0.0),
    }
    for node in reversed(chain.nodes[:-1]):
        node.graph.erase_node(node)
    layout.avoid_writing_to_view(last)


def _join_prologues(norms: set[Node]) -> None:
    """Gives a batch norm to the plain convolution that comes next, if that alone reads it."""
    for norm in norms:
        conv = norm.next
        while conv.op == "placeholder" or conv.target is layers.with_contiguous_gradient:
            conv = conv.next
        is_pair = (
            list(norm.users) == [conv]
            and conv.target is layers.conv2d
            and "stays_nhwc" in norm.kwargs
        )
        if (
            not is_pair
            or norm.kwargs["kind"] != "batch_norm"
            or norm.kwargs["residual"]
            or len(conv.args) != 7
        ):
            continue
        if conv.args[0] is norm and not any(
            conv.kwargs[step] for step in ("norm", "residual", "relu")
        ):
            conv.target = layers.norm_and_conv2d
            conv.args = norm.args, norm.kwargs["epilogue"], *conv.args[1:]
            norm.graph.erase_node(norm)


def _recompute_joins(graph: Graph, norms: set[Node]) -> None:
    """A DenseNet's norms each save a concatenation of the same few maps. They keep the maps."""
    joins = [n for n in graph.nodes if name_of(n) in ("cat", "concat") and "out" not in n.kwargs]
    for node in joins:
        is_shared = any(set(joins) & (set(part.users) - {node}) for part in node.all_input_nodes)
        if (
            is_shared
            and norms & node.users.keys()
            and not changes_later(node.all_input_nodes, node)
        ):
            node.target = layers.cat


def _state_of(chain: NormChain) -> list[Node]:
    return [each for each in chain.arguments[1:] if getattr(each, "op", None) == "placeholder"]


def _repays_transposes(conv: Node) -> bool:
    """Whether our kernel repays transposing both ways. Only a dense window on the CPU does."""
    weight = dynamo.example_of(argument(conv, 1, "weight"))
    return (
        name_of(conv) == "conv2d"
        and weight.is_cpu
        and weight.shape[1] >= 16
        and weight.shape[2] > 1
    )


def _sources(weight: Node, least_rank: int = 3) -> list[Node]:
    """The graph's inputs that the weight comes from and that could be filters, nearest first."""
    nodes = [weight]
    for node in itertools.islice(nodes, 64):
        nodes += node.all_input_nodes
    inputs = [node for node in nodes if node.op == "placeholder"]
    return [node for node in inputs if getattr(dynamo.example_of(node), "ndim", 0) >= least_rank]


def inductor(module: GraphModule, inputs: list[object], **options: Any) -> Callable[..., object]:
    """`torch.compile(model, backend="nhwc_conv")`."""
    return Backend("auto", Journal(None), partial(dynamo.inductor, **options))(module, inputs)
