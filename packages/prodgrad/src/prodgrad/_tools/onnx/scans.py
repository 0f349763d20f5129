"""A linear scan as ONNX's Scan: the sequential loop itself, in float64.

A parallel form in standard operators would overflow or cancel where the loop does not.
"""

from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals.onnx_scan import scan
from gradops_utils.errors import ArgumentTypeError

from .segments import segments_of

_STEP = """
graph(%scan_state : {0}, %scan_gate : {0}, %scan_input : {0}, %scan_restarts : Bool()):
  %scan_zero : Double(device=cpu) = onnx::Constant[value={{0.}}]()
  %scan_is_zero : Tensor = onnx::Equal(%scan_state, %scan_zero)
  %scan_stops : Tensor = onnx::Or(%scan_restarts, %scan_is_zero)
  %scan_product : Tensor = onnx::Mul(%scan_gate, %scan_state)
  %scan_passed : Tensor = onnx::Where(%scan_stops, %scan_zero, %scan_product)
  %scan_next : {0} = onnx::Add(%scan_passed, %scan_input)
  %scan_output : {0} = onnx::Identity(%scan_next)
  return (%scan_next, %scan_output)
"""


def _step(state: Tensor, gate: Tensor, input: Tensor, restarts: Tensor) -> Tensor:
    """As in the kernels, a zero state stays zero beside any gate."""
    return (gate * state).masked_fill(restarts | (state == 0), 0) + input


def linear_scan(
    plan: Any, gates: Any, inputs: Tensor, dim: int, initial: Tensor | None, reverse: bool
) -> Tensor:
    dim = plan.options[0].dim
    gates, inputs, initial = _widened(plan, gates, inputs, initial)
    order = [dim, *(each for each in range(inputs.dim()) if each != dim)]
    gates, inputs = gates.permute(order), inputs.permute(order)
    restarts = torch.zeros(inputs.shape[0], dtype=torch.bool, device=inputs.device)
    states = _loop(gates, inputs, restarts, initial, reverse)
    return states.permute([order.index(each) for each in range(len(order))]).to(plan.dtype)


def segment_linear_scan(
    plan: Any, gates: Any, inputs: Tensor, offsets: Tensor, initial: Tensor | None, reverse: bool
) -> Tensor:
    gates, inputs, initial = _widened(plan, gates, inputs, initial)
    segments = segments_of(inputs, offsets)
    restarts = segments.rows == (segments.ends - 1 if reverse else segments.starts)
    along = (slice(None), *[None] * (inputs.dim() - 1))
    if initial is not None:
        zeros = inputs.new_zeros((1, *inputs.shape[1:]))
        initial = initial.expand(offsets.shape[0] - 1, *inputs.shape[1:])
        states = torch.cat([zeros, initial, zeros]).index_select(0, segments.number)
        inputs = inputs + (gates * states).masked_fill(~restarts[along] | (states == 0), 0)
    states = _loop(gates, inputs, restarts, None, reverse)
    return states.masked_fill(~segments.is_covered[along], 0).to(plan.dtype)


def _widened(plan: Any, gates: Any, inputs: Tensor, initial: Tensor | None) -> Any:
    """The operands in float64. The gates and the inputs have the result's shape."""
    if plan.dtype.is_complex:
        raise ArgumentTypeError(f"a scan must be real to export to ONNX, but is {plan.dtype}")
    inputs, tensor, initial = plan.cast(
        (inputs, gates if torch.is_tensor(gates) else None, initial)
    )
    if tensor is None:
        tensor = torch.tensor(plan.options[0].gate, dtype=torch.float64, device=inputs.device)
    operands = torch.broadcast_tensors(tensor.double(), inputs.double())
    return *operands, None if initial is None else initial.double()


def _loop(
    gates: Tensor, inputs: Tensor, restarts: Tensor, initial: Tensor | None, reverse: bool
) -> Tensor:
    """Scans dimension 0. One more step in front loads the initial state, so none is too few."""
    zeros = inputs.new_zeros((1, *inputs.shape[1:]))
    fronts = zeros, zeros if initial is None else zeros + initial, restarts.new_zeros(1)
    slices = [
        torch.cat([front, each.flip(0) if reverse else each])
        for front, each in zip(fronts, (gates, inputs, restarts), strict=True)
    ]
    body = _STEP.format(f"Double({', '.join('*' * (inputs.dim() - 1))})")
    states = scan(_step, body, zeros[0], slices)[1:]
    return states.flip(0) if reverse else states
