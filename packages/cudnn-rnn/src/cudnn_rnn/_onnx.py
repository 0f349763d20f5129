"""A layer as ONNX's own LSTM, GRU or RNN node, for both of torch's exporters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals.tracers import is_jit_tracing, untraced

from . import _fallback
from ._lowering import lower
from ._stack import Stack, Values, Weights, group_weights

# For each of ONNX's gates, its place among torch's.
_GATE_ORDERS = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}


def recur(layer: Stack) -> Values:
    projects = group_weights(layer.weights, layer.directions)[0].projection is not None
    return lower(layer, _projected if projects else _plain)


def _projected(layer: Stack) -> Values:
    """ONNX has no projection, so the node recurs on the unprojected h, through W_hh @ W_hr.

    The initial h is projected already. It enters as more features of each direction's first step.
    """
    input = layer.input
    groups: list[Any] = group_weights(layer.weights, layer.directions)
    times = torch.arange(input.shape[0], device=input.device).reshape(-1, 1, 1)
    lasts = times[-1] if layer.lengths is None else layer.lengths.to(input.device).unsqueeze(1) - 1
    features, weights = [input], list[Tensor]()
    for index, own in enumerate(groups):
        features.append(torch.where(times == (lasts if index else 0), layer.h[index], 0))
        of_states = [own.recurrent * float(k == index) for k in range(layer.directions)]
        weights += [torch.cat([own.input, *of_states], 1), own.recurrent @ own.projection]
        weights += [bias for bias in (own.input_bias, own.recurrent_bias) if bias is not None]

    start = torch.zeros_like(layer.c)  # type: ignore[arg-type]
    output, h, c = _plain(layer.replace(input=torch.cat(features, 2), h=start, weights=weights))
    projections = torch.stack([own.projection.t() for own in groups])
    parts = output.chunk(layer.directions, 2)
    output = torch.cat([part @ projections[k] for k, part in enumerate(parts)], 2)
    return Values(output, h @ projections, c)


def _plain(layer: Stack) -> Values:
    lengths = None if layer.lengths is None else layer.lengths.int()
    weights = _weights(layer.cell, group_weights(layer.weights, layer.directions))
    inputs = [layer.input, *weights, lengths, layer.h, *([] if layer.c is None else [layer.c])]
    kind, _, activation = layer.cell.partition("_")
    attributes: dict[str, Any] = {
        "hidden_size": int(layer.outputs),
        "direction": "bidirectional" if layer.bidirectional else "forward",
    }
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if kind == "RNN":
        attributes["activations"] = [activation.title()] * layer.directions

    if is_jit_tracing():
        node: Any = _TracedNode
        results = node.apply(lambda: _results(layer), kind, attributes, *inputs)
    else:
        steps, batch, _ = layer.input.shape
        shapes: list[Any] = [(steps, layer.directions, batch, layer.outputs)]
        shapes += [layer.h.shape] * (1 if layer.c is None else 2)
        dtypes = [layer.input.dtype] * len(shapes)
        results = torch.onnx.ops.symbolic_multi_out(
            kind, inputs, attributes, dtypes=dtypes, shapes=shapes
        )
        results = [each.to(layer.input.device) for each in results]
    output, h, *c = results
    return Values(torch.cat(output.unbind(1), 2), h, c[0] if c else None)


def _weights(cell: str, groups: Sequence[Weights]) -> list[Tensor | None]:
    """ONNX's W, R and B."""
    order = _GATE_ORDERS[cell]

    def gathered(weights: Sequence[Any]) -> Tensor:
        size = int(weights[0].shape[0]) // len(order)
        gates = [[weight[k * size : (k + 1) * size] for k in order] for weight in weights]
        return torch.stack([torch.cat(each) for each in gates])

    input, recurrent, *biases, _ = zip(*groups, strict=True)
    bias = None if biases[0][0] is None else torch.cat(list(map(gathered, biases)), 1)
    return [gathered(input), gathered(recurrent), bias]


def _results(layer: Stack) -> tuple[Tensor, ...]:
    """What the node gives, since the TorchScript exporter runs the model on real tensors."""
    with untraced():
        output, h, c = _fallback.results(layer)
        output = output.unflatten(2, (layer.directions, -1)).transpose(1, 2).contiguous()
    return (output, h) if c is None else (output, h, c)


class _TracedNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Any, *_: object) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in results())  # The tracer must see them being made.

    @staticmethod
    def symbolic(graph: Any, _: object, kind: str, attributes: Any, *inputs: Any) -> Any:
        from torch.onnx import symbolic_opset9

        given = [symbolic_opset9.unused(graph) if each is None else each for each in inputs]
        typed = {f"{k}_{'i' if isinstance(v, int) else 's'}": v for k, v in attributes.items()}
        return graph.op(kind, *given, outputs=3 if kind == "LSTM" else 2, **typed)
