"""Keeps our results channels_last while no op could tell, and then restores the model's format.

Other ops can tell: `view` needs its strides, dropout draws in memory order, and torch's norms
add less accurately in channels_last.
"""

import inspect
from collections.abc import Callable, Iterable, Set
from functools import cache

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument, map_arg

from gradops_utils._torch_internals.dynamo import example_of

from . import layers
from .nodes import argument, has_usual_format, is_planar, name_of, returned_input

_ANY_FORMAT = set(
    """add sub mul div truediv iadd isub imul itruediv neg clamp to float type_as cat concat pad
    relu relu6 hardtanh leaky_relu elu selu silu gelu mish hardswish hardsigmoid sigmoid tanh mean
    max_pool2d avg_pool2d adaptive_avg_pool2d interpolate size dim""".split()  # noqa: SIM905
)
_KEEP_NOTHING = "add", "size", "dim"

Origins = dict[Node, Node | None]


def settle_formats(
    graph: Graph, convolutions: Set[Node], norms: Set[Node]
) -> tuple[set[Node], Origins]:
    """Splits the nodes that we make channels_last into those that stay and those to copy back.

    Each node to copy back comes with its `_origin`.
    """
    ours = convolutions | norms

    @cache
    def can_stay(node: Node) -> bool:
        """A user that works in place shares the tensor, so its own users count too.

        Ours never do, even where the op that they replace did.
        """
        return all(
            user in ours
            or (_takes_any_format(user) and (returned_input(user) is not node or can_stay(user)))
            for user in node.users
        )

    relaid, restored, origins = Origins(), Origins(), Origins()
    for node in graph.nodes:
        sources = [source] if (source := returned_input(node)) else node.all_input_nodes
        if (node in ours or relaid.keys() & sources) and isinstance(example_of(node), Tensor):
            origin = origins[node] = _origin(node, sources, origins, node in convolutions)
            if is_planar(node) or origin is not None:
                (relaid if can_stay(node) else restored)[node] = origin
    return set(relaid), restored


def _origin(node: Node, sources: list[Node], origins: Origins, is_convolution: bool) -> Node | None:
    """The node whose real format this one has in the model, since Dynamo may mispredict it.

    None if the format is certain, as it is after an input of the graph.
    """
    images = [each for each in sources if getattr(example_of(each), "ndim", 0) == 4]
    if not images or is_planar(images[0]) != is_planar(node) or not has_usual_format(images[0]):
        return None
    if is_convolution and not all(map(is_planar, images[1:2])):  # The weight decides.
        return None
    origin = origins.get(images[0], images[0])
    return None if origin is None or origin.op == "placeholder" else origin


def restore_formats(graph: Graph, relaid: set[Node], restored: Origins) -> None:
    """Restores formats in both passes: a Function's backward may need a contiguous gradient."""
    for node in [*relaid, *restored]:
        for source in node.all_input_nodes:
            value = example_of(source)
            is_outside = source not in relaid and is_planar(source) and value.dim() == 4
            if is_outside and value.requires_grad and source is not returned_input(node):
                with graph.inserting_before(node):
                    node.replace_input_with(source, _call(layers.with_contiguous_gradient, source))
    for node, origin in restored.items():
        stays = origin is not None and real_format(origin)
        with graph.inserting_after(node):
            copy = _call(layers.restored, node, stays)
        node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def skip_permutes(ours: Set[Node]) -> None:
    """Hands NHWC tensors straight from one of our layers to the next, where no other op looks.

    That also lets autograd add up their gradients in place, which it will not do to a view.
    """
    for node in ours:
        if all(user in ours and not _is_used_as_state(node, user) for user in node.users):
            node.update_kwarg("stays_nhwc", True)


def transpose_once(norm: Node) -> None:
    """Has a norm keep a channels_last copy of a contiguous input, which each pass would transpose.

    That takes no more memory, unless some other op keeps the original.
    """
    x = norm.args[0]
    if isinstance(x, Node) and x.target is layers.with_contiguous_gradient:
        readers = {user for each in x.all_input_nodes[0].users for user in _through_identity(each)}
        if all(
            name_of(each) in _KEEP_NOTHING or each.target is layers.is_channels_last
            for each in readers - {norm}
        ):
            with norm.graph.inserting_before(norm):
                norm.update_arg(0, _call(layers.nhwc_copy, x))


def _through_identity(node: Node) -> Iterable[Node]:
    return node.users if node.target is layers.with_contiguous_gradient else [node]


def _is_used_as_state(node: Node, user: Node) -> bool:
    """Whether the user takes the node as a weight or the like, and not as an image."""
    state: list[Node] = []
    map_arg((user.args[1:], user.kwargs | {"input": None, "residual": None}), state.append)
    return node in state


def real_format(node: Node) -> Node:
    """Adds a node that tells at run time whether this node's result is channels_last."""
    with node.graph.inserting_after(node):
        return node.graph.call_function(layers.is_channels_last, (node,))


def avoid_writing_to_view(node: Node) -> None:
    """Turns off `inplace` after the node: its result is a view, which autograd would copy."""
    user = next(iter(node.users), node)
    is_alone = len(node.users) == 1 and example_of(node).requires_grad
    if is_alone and inspect.isfunction(user.target) and name_of(user) in _ANY_FORMAT:
        call = inspect.signature(user.target).bind(*user.args, **user.kwargs)
        if call.arguments.get("inplace"):
            call.arguments["inplace"] = False
            user.args, user.kwargs = call.args, call.kwargs


def _takes_any_format(node: Node) -> bool:
    name, value = name_of(node).rstrip("_"), example_of(node)
    if name in ("dropout", "dropout2d"):
        return returned_input(node) is not None and not argument(node, 2, "training", True)
    if name == "batch_norm":
        trains = [getattr(example_of(t), "requires_grad", False) for t in node.all_input_nodes[1:]]
        is_known = not (argument(node, 5, "training") or any(trains))
    else:
        is_known = name in _ANY_FORMAT and not {"memory_format", "out"} & set(node.kwargs)
    if not is_known or not isinstance(value, Tensor):
        return is_known and name in ("size", "dim")
    return has_usual_format(node)


def _call(function: Callable[..., object], source: Node, *options: Argument) -> Node:
    node = source.graph.call_function(function, (source, *options))
    node.meta = dict(source.meta)
    return node
