"""Hands a layer that ATen would compute anyway to torch's own function, and so to its autograd.

A node in Python adds tens of microseconds to a training step, and would gain nothing there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import any_requires_grad, is_plain_eager
from gradops_utils.arguments import KERNEL_DTYPES, autocast_dtype, memory_format
from gradops_utils.conv import aten
from gradops_utils.conv.aten import Optional
from gradops_utils.conv.geometry import Geometry, Shape, check_op_arguments
from gradops_utils.conv.onednn import has_onednn_fault_at_any_order
from gradops_utils.conv.problem import Problem, Result
from gradops_utils.conv.tensors import dense_strides

from ._kernels import LAYER, is_on_aten, sums_bias_on_aten


class Handover(NamedTuple):
    function: Callable[..., Tensor]
    options: Sequence[Any]
    layout: torch.memory_format

    trains: bool
    """Whether torch may take the backward pass too."""

    def run(self, input: Tensor, weight: Tensor, bias: Optional, keeps_node: bool) -> Optional:
        """The output, or None if this call needs our node."""
        if torch.is_grad_enabled() and any_requires_grad(input, weight, bias):
            # Torch's node would save a tensor that only a frozen one's gradient needs.
            is_whole = input.requires_grad and weight.requires_grad
            if keeps_node or not (self.trains and is_whole):
                return None
        output = self.function(input, weight, bias, *self.options)
        return output.contiguous(memory_format=self.layout)


class LayerPlan(Plan):
    handover: Handover | None = None


def plan(
    tensors: Tensors, shape: Shape, geometry: Geometry, layout: bool, transposed: bool
) -> Handover | None:
    """For a call under "auto". `shape` is that of the ordinary convolution's input."""
    features, weight, bias = tensors
    if not is_plain_eager(tensors) or features.dtype not in KERNEL_DTYPES:
        return None
    # Torch may give the gradient of any other tensor a format that is not the tensor's.
    if features.dim() != weight.dim() or any(
        each.stride() != dense_strides(each.shape, layout) for each in (features, weight)
    ):
        return None
    check_op_arguments(shape, weight.shape, geometry)
    problem = Problem.of(shape, weight.shape, geometry, features, layout)
    problem = problem._replace(dtype=autocast_dtype(features))
    forward: Result = "grad_input" if transposed else "output"
    if not is_on_aten(problem, "auto", (forward,), transposed):
        return None

    is_faulty = features.is_cpu and has_onednn_fault_at_any_order(shape, weight.shape, geometry)
    trains = (
        not is_faulty
        and is_on_aten(problem, "auto", LAYER, transposed)
        and (bias is None or sums_bias_on_aten(problem, "auto", transposed))
    )
    function, options = aten.namesake(problem, transposed)
    return Handover(function, options, memory_format(layout, len(shape)), trains)
