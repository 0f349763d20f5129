"""A module's `forward` with its chains fused, and the conditions under which it still holds."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from gradops_utils._torch_internals import has_hooks
from gradops_utils.arguments import (
    KERNEL_DTYPES,
    accumulator_dtype,
    autocast_dtype,
    is_channels_last,
)
from gradops_utils.conv.geometry import make_geometry, padding_of

from .._layer import as_nchw, as_nhwc
from ..functional import layer_conv2d
from ..norms import fold_norm
from .chains import ADDS_IN_PLACE, Chain, find_chains
from .classes import stock_class
from .members import follows_mode
from .tracing import trace


@dataclass
class Watch:
    """What tracing took for granted about one module."""

    path: tuple[str, ...]
    kind: type
    attributes: list[tuple[str, Any]]
    children: list[tuple[str, bool]] | None
    """If it was traced into: each name, and whether it is None."""

    def holds(self, root: Any) -> bool:
        module = root
        for name in self.path:
            module = module._modules.get(name)
            if module is None:
                return False
        if self.path and (stock_class(module) is not self.kind or has_hooks(module)):
            return False
        for name, value in self.attributes:
            now = getattr(module, name, None)
            if type(now) is not type(value) or now != value:
                return False
        children = module._modules.items()
        return self.children is None or self.children == [(k, v is None) for k, v in children]


class Program:
    """For one of the two modes. It holds no module, so that replicas can share it."""

    def __init__(
        self, module: nn.Module, inline: Container[str], training: bool, engine: str
    ) -> None:
        traced = trace(module, inline, training)
        chains = [c for c in find_chains(traced.graph, module, False) if len(c.nodes()) > 1]
        members = [str(n.target) for c in chains for n in c.nodes() if n.op == "call_module"]
        self._watches = [
            _watch_traced(module, path, training) for path in sorted({"", *traced.inlined})
        ]
        self._watches += [_watch_member(module, path) for path in dict.fromkeys(members)]
        self._arguments = traced.arguments
        for chain in chains:
            _replace(chain, traced.graph, engine)
        self._forward: Callable[..., Any] = type(fx.GraphModule(module, traced.graph)).forward

    def applies(self, module: nn.Module, args: Sequence[Any]) -> bool:
        if len(args) != self._arguments or any(arg is None for arg in args):
            return False
        return all(watch.holds(module) for watch in self._watches)

    def __call__(self, module: nn.Module, args: Sequence[Any]) -> Any:
        return self._forward(module, args)


def _watch_traced(root: nn.Module, path: str, training: bool) -> Watch:
    module = root.get_submodule(path)
    attributes = {
        k: v
        for k, v in vars(module).items()
        if _is_plain(v) and not k.startswith(("_is_full", "_fused"))
    }
    children = [(name, child is None) for name, child in module._modules.items()]
    names = tuple(filter(None, path.split(".")))
    return Watch(
        names, stock_class(module), [*(attributes | {"training": training}).items()], children
    )


def _watch_member(root: nn.Module, path: str) -> Watch:
    module = root.get_submodule(path)
    attributes = [("training", False)] if follows_mode(module) else []
    return Watch(tuple(path.split(".")), stock_class(module), attributes, None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))


def _replace(chain: Chain, graph: fx.Graph, engine: str) -> None:
    nodes, add = chain.nodes(), chain.add
    addends = [] if add is None else [node for node in add.all_input_nodes if node not in nodes]
    with graph.inserting_before(add or chain.conv):
        conv, norm = (
            node and graph.get_attr(str(node.target)) for node in (chain.conv, chain.norm)
        )
        in_place = add is not None and add.target in ADDS_IN_PLACE
        options = in_place, chain.relu is not None, engine
        call = graph.call_function(run_chain, (conv, norm, chain.conv.args[0], addends, *options))
    nodes[-1].replace_all_uses_with(call)
    for node in reversed(nodes):
        graph.erase_node(node)


def run_chain(
    conv: Any, norm: Any, x: Any, addends: Sequence[Any], in_place: bool, relu: bool, engine: str
) -> Any:
    """Takes and gives (N, C, H, W), in the memory format that torch would."""
    if not isinstance(x, Tensor) or x.dim() != 4 or x.dtype not in KERNEL_DTYPES:
        return _finish(conv(x) if norm is None else norm(conv(x)), addends, in_place, relu)

    weight, scale, bias = conv.weight, None, conv.bias
    if norm is not None:
        scale, bias = fold_norm(norm, bias, accumulator_dtype(x))
    operands = conv, padding_of(conv), as_nhwc(x), as_nhwc(weight), bias
    is_whole = all(_is_like_output(addend, conv, x, weight) for addend in addends)
    y = layer_conv2d(
        *operands,
        scale=scale,
        residual=as_nhwc(addends[0]) if addends and is_whole else None,
        activation="relu" if relu and is_whole else None,
        engine=engine,
    )
    y = as_nchw(y) if x.stride(1) == 1 or is_channels_last(weight) else as_nchw(y).contiguous()
    return y if is_whole else _finish(y, addends, in_place, relu)


def _is_like_output(addend: Any, conv: Any, x: Tensor, weight: Tensor) -> bool:
    """If not, the sum broadcasts or promotes."""
    geometry = make_geometry(
        weight.shape, conv.stride, padding_of(conv), conv.dilation, conv.groups
    )
    shape = x.shape[0], weight.shape[0], *geometry.output_size(x.shape[2:], weight.shape[2:])
    return (
        isinstance(addend, Tensor)
        and (addend.dtype, addend.device) == (autocast_dtype(x), x.device)
        and tuple(addend.shape) == shape
    )


def _finish(y: Tensor, addends: Sequence[Any], in_place: bool, relu: bool) -> Tensor:
    for addend in addends:
        y = y.add_(addend) if in_place else y + addend
    return torch.relu(y) if relu else y
