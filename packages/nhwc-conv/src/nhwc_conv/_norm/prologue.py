"""A convolution that batch-normalises its input as it packs it, on the CPU.

The norm's result then never goes to memory.
"""

import torch
from torch import Tensor

from gradops_utils.conv.problem import Problem

from .._activations import SMOOTH
from .._native import STEPS, define_for_cpu
from .kernels import OPTIONS

_NORM = "Tensor x, Tensor? norm_weight, Tensor? norm_bias, Tensor mean, Tensor variance"

forward = define_for_cpu(
    f"_native_norm_conv2d({_NORM}, Tensor weight, Tensor? bias, {OPTIONS}, {STEPS}) -> Tensor"
)
backward = define_for_cpu(
    f"_native_norm_conv2d_backward(Tensor grad_output, {_NORM}, Tensor weight, {OPTIONS}, "
    f"{STEPS}, bool needs_x, bool needs_weight, bool needs_bias) -> (Tensor, Tensor, Tensor)"
)


def pays(x: Tensor, activation: str, problem: Problem) -> bool:
    is_depthwise = problem.group_inputs == problem.group_outputs == 1
    # With fewer channels the engine may put pixels in its vectors, which are slow to gather.
    fills_vectors = min(problem.group_inputs, problem.group_outputs) >= 16
    # A depthwise layer's halos would repeat more exponentials than the pass over memory costs.
    has_cheap_halos = problem.taps <= 9 and activation not in SMOOTH
    return (
        x.dtype == torch.float32
        and x.is_contiguous()
        and (has_cheap_halos if is_depthwise else fills_vectors)
    )
