"""The Dynamo backend, which rewrites a graph and its checkpoints, and then runs or compiles it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from gradops_utils._torch_internals import dynamo

from . import layers
from .chains import find_chains
from .nodes import name_of
from .recompute import with_recipes
from .report import Journal, Outcome, Places
from .rewrite import Found, join_prologues, replace_chains, sources, weights_of
from .rollback import changed_inputs, with_modes_restored, with_rollback, with_switches_restored
from .schedule import add_sites

_SAVE_NOTHING = "output", layers.is_channels_last

# A recipe would miss a write through `.data`, and `torch.func.grad` refuses the recipes' hooks.
_NO_RECIPES = "_get_data_attr", "_saved_tensors_hooks_disable"

# Checks leave these behind unused, where they would count as users of a tensor.
_ONLY_READ = "size", "dim", "stride", "getitem", "getattr"

# After one of these, the example of a tensor no longer has the shape that it had before.
_RESHAPE_IN_PLACE = "t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_"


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
        places = Places([(each, [graph_inputs[node] for node in nodes]) for each, nodes in found])
        graph_break = dynamo.graph_break_of(module)
        if self.compiler is None:
            compiled = with_recipes(module.forward) if module.meta["recomputes"] else module.forward
            compiled = with_modes_restored(with_switches_restored(compiled, module.graph))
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
        if veto:
            found += [(Outcome("conv", veto), weights_of(chain)) for chain in chains]
        else:
            found += replace_chains(graph, chains, self.engine)
        if self.compiler is None:
            join_prologues(graph)
            module.meta["recomputes"] = _recomputes(graph)
            add_sites(graph, self.engine)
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
                found.append(
                    (outcome, [each for k in nodes for each in sources(outer[k], least_rank=1)])
                )
            if self.compiler is None:
                is_state = [dynamo.is_module_state(each) for each in arguments]
                node.target, node.args = layers.checkpointed, (body, is_state, *arguments)
                node.kwargs = node.kwargs | ({"context_fn": context} if context else {})
        return found


def _recomputes(graph: Graph) -> bool:
    """Hooks slow down the saving of every tensor, so they are set only if a recipe may be used."""
    has_recipes = any(map(_may_be_recomputed, graph.nodes))
    return has_recipes and not any(name_of(node) in _NO_RECIPES for node in graph.nodes)


def _may_be_recomputed(node: Node) -> bool:
    offers = node.target in (layers.norm, layers.cat) and _may_be_saved(node)
    return (offers or node.target is layers.norm_and_conv2d) and dynamo.example_of(
        node
    ).requires_grad


def _may_be_saved(node: Node) -> bool:
    return any(
        _may_be_saved(user) if user.target is layers.restored else user.target not in _SAVE_NOTHING
        for user in node.users
    )


def inductor(module: GraphModule, inputs: list[object], **options: Any) -> Callable[..., object]:
    """`torch.compile(model, backend="nhwc_conv")`."""
    return Backend("auto", Journal(None), partial(dynamo.inductor, **options))(module, inputs)
