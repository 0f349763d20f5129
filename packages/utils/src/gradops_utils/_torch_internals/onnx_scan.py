"""ONNX's Scan operator, for which neither of torch's exporters has a public way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tracers import is_jit_tracing, untraced


def scan(step: Callable[..., Tensor], body: str, start: Tensor, slices: Sequence[Tensor]) -> Tensor:
    """Stacks the states of `state = step(state, *slices[t])`. There must be at least one step.

    Args:
        body: the same step in TorchScript's IR of ONNX operators, which returns the state twice.
    """
    start, *slices = (each.detach() for each in (start, *slices))
    if is_jit_tracing():
        node: Any = _TracedScan
        return node.apply(step, body, start, *slices)

    def carry_and_output(*tensors: Tensor) -> list[Tensor]:
        state = step(*tensors)
        return [state, state.clone()]

    from torch._higher_order_ops.scan import scan_op

    return scan_op(carry_and_output, [start], slices, ())[1]


class _TracedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Any, _: str, start: Tensor, *slices: Tensor) -> Tensor:
        with untraced():
            states = [start]
            for each in zip(*slices, strict=True):
                states.append(step(states[-1], *each))
            stacked = torch.stack(states[1:])
        return stacked.clone()  # The tracer must see it being made.

    @staticmethod
    def symbolic(graph: Any, _: object, body: str, start: Any, *slices: Any) -> Any:
        parsed = torch._C.parse_ir(body, parse_tensor_constants=True)
        attributes = {"body_g": parsed, "num_scan_inputs_i": len(slices)}
        return graph.op("Scan", start, *slices, outputs=2, **attributes)[1]
