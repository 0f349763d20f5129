"""A module's `forward` with its chains fused, and the conditions under which it still holds."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from gradops_utils.arguments import (
    KERNEL_DTYPES,
    accumulator_dtype,
    autocast_dtype,
    is_channels_last,
)
from gradops_utils.conv.geometry import make_geometry, padding_of

from .._folding import fold_norm, follows_mode, frozen_eps
from .._layer import as_nchw, as_nhwc
from ..functional import layer_conv2d
from .chains import ADDS_IN_PLACE, Chain, find_chains
from .conditions import MISSING, Conditions
from .tracing import trace


class Program:
    """For one of the two modes. It holds no module, so that replicas can share it."""

    def __init__(
        self, module: nn.Module, inline: Container[str], training: bool, engine: str
    ) -> None:
        traced = trace(module, inline, training)
        chains = [c for c in find_chains(traced.graph, module, False) if len(c.nodes()) > 1]
        self.conditions = traced.conditions
        for chain in chains:
            _watch_members(chain, module, self.conditions)
            _replace(chain, traced.graph, module, engine)
        self._forward: Callable[..., Any] = type(fx.GraphModule(module, traced.graph)).forward

    def __call__(self, module: nn.Module, args: Sequence[Any]) -> Any:
        return self._forward(module, args)


def _watch_members(chain: Chain, root: nn.Module, conditions: Conditions) -> None:
    for path in (str(node.target) for node in chain.nodes() if node.op == "call_module"):
        member = root.get_submodule(path)
        conditions.forbid_hooks(path, member)
        if follows_mode(member):
            conditions.watch(path, member, training=False)
    # What it overtakes must stay harmless.
    for path in (str(node.target) for node in chain.overtaken() if node.op == "call_module"):
        other = root.get_submodule(path)
        conditions.forbid_hooks(path, other)
        conditions.watch(path, other, inplace=getattr(other, "inplace", MISSING))


def _replace(chain: Chain, graph: fx.Graph, root: nn.Module, engine: str) -> None:
    nodes, add = chain.nodes(), chain.add
    member = chain.norm and root.get_submodule(str(chain.norm.target))
    eps = None if member is None or hasattr(member, "eps") else frozen_eps(member)
    addends = [] if add is None else [node for node in add.all_input_nodes if node not in nodes]
    with graph.inserting_before(add or chain.conv):
        conv, norm = (
            node and graph.get_attr(str(node.target)) for node in (chain.conv, chain.norm)
        )
        in_place = add is not None and add.target in ADDS_IN_PLACE
        options = in_place, chain.relu is not None, eps, engine
        call = graph.call_function(run_chain, (conv, norm, chain.conv.args[0], addends, *options))
    nodes[-1].replace_all_uses_with(call)
    for node in reversed(nodes):
        graph.erase_node(node)


def run_chain(
    conv: Any,
    norm: Any,
    x: Any,
    addends: Sequence[Any],
    in_place: bool,
    relu: bool,
    eps: float | None,
    engine: str,
) -> Any:
    """Takes and gives (N, C, H, W), in the memory format that torch would.

    `eps` is for a norm that has its own only in its code.
    """
    if not isinstance(x, Tensor) or x.dim() != 4 or x.dtype not in KERNEL_DTYPES:
        return _finish(conv(x) if norm is None else norm(conv(x)), addends, in_place, relu)

    weight, scale, bias = conv.weight, None, conv.bias
    if norm is not None:
        scale, bias = fold_norm(norm, norm.eps if eps is None else eps, bias, accumulator_dtype(x))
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
