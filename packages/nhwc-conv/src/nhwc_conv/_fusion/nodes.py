"""What the nodes of Dynamo's graphs call, their formats, and which tensors they may change."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from gradops_utils._torch_internals.dynamo import example_of, example_strides, storage_of

_HARMLESS = "_log_api_usage_once", "_check", "_assert", "_assert_scalar", "_assert_async"
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool, int, float, torch.Size


def name_of(node: Node) -> str:
    """The name of the node's method, or torch or Python function. An op's has its namespace."""
    if node.op != "call_function":
        return str(node.target) if node.op == "call_method" else ""
    home = getattr(node.target, "__module__", None) or "torch"
    is_own = home.split(".")[0] in ("torch", "_operator", "builtins")
    if not is_own or home.startswith("torch._ops"):
        return str(node.target)
    return node.target.__name__  # type: ignore[union-attr]


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def returned_input(node: Node) -> Node | None:
    """The input that the node returns, as an in-place op does, or None."""
    own = example_of(node)
    inputs = node.all_input_nodes if isinstance(own, Tensor) else []
    return next((source for source in inputs if example_of(source) is own), None)


def written_by(node: Node) -> list[Node] | None:
    """The tensors that the node may change. None if it may change anything, even autocast."""
    name, value = name_of(node), example_of(node)
    if node.op in ("placeholder", "get_attr") or name in _HARMLESS:
        return []
    is_foreign = not name.isidentifier() and not name.startswith("convgrad.")
    if is_foreign or not isinstance(value, (Tensor, tuple, list, *_SYMBOLS)):
        return None
    if name.endswith("_norm") or name.startswith(("embedding", "_foreach")) or "out" in node.kwargs:
        # These update statistics, renormalise a weight, or write to an argument.
        is_frozen = name == "batch_norm" and not argument(node, 5, "training")
        spared = 1 if name.endswith("_norm") else 0  # A norm only reads its input.
        return [] if is_frozen else node.all_input_nodes[spared:]
    return [source] if (source := returned_input(node)) else []


def storages(nodes: Iterable[object]) -> set[int]:
    return {storage_of(each) for each in map(example_of, nodes) if isinstance(each, Tensor)}


def written_storages(nodes: Iterable[Node]) -> set[int]:
    """Those that the nodes may change. An unknown op counts as changing all its inputs."""
    written = list[Node]()
    for node in nodes:
        written += node.all_input_nodes if (own := written_by(node)) is None else own
    return storages(written)


def is_planar(node: Node) -> bool:
    """Whether the node's result is contiguous in the original model."""
    value = example_of(node)
    return isinstance(value, Tensor) and _is_in_order(value, range(value.dim()))


def has_usual_format(node: Node) -> bool:
    """Whether the node's result is contiguous or channels_last."""
    value = example_of(node)
    return is_planar(node) or (value.dim() == 4 and _is_in_order(value, (0, 2, 3, 1)))


def _is_in_order(tensor: Tensor, dims: Iterable[int]) -> bool:
    strides = [example_strides(tensor)[dim] for dim in dims]
    return strides == sorted(strides, reverse=True)
