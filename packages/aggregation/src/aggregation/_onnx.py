"""ONNX has none of our ops, so while a model is exported to it, plain torch stands in."""

from torch import Tensor

from gradops_utils import Op, Plan
from gradops_utils._torch_internals.tracers import is_exporting_to_onnx

from . import _fallback, _ops


def run(op: Op, plan: Plan, *tensors: Tensor) -> Tensor:
    if plan.is_direct or not is_exporting_to_onnx():
        return op.run(plan, *tensors)
    operands = plan.cast(tensors)
    features, other = operands[0], operands[-1]
    if op is _ops.correlate:
        groups, _, window = plan.options
        return _fallback.correlate(features, other, groups, window).to(features.dtype)
    window, _ = plan.options
    if op in (_ops.subtraction, _ops.subtraction2):
        return _fallback.subtract(features, other, window).to(features.dtype)
    weight = _fallback.softmax(other) if op is _ops.softmax_aggregate else other
    return _fallback.aggregate(features, weight, window).to(features.dtype)
