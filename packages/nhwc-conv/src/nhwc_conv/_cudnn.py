"""A layer's forward pass as one call of cuDNN's, with its bias, its residual and its ReLU.

Only tuned routes take it. cuDNN does not promise that its ReLU passes NaN on, and it chooses among
closed kernels, so each layer's is probed before it is trusted.
"""

import threading
import warnings

import torch
from torch import Tensor

from gradops_utils.conv.aten import Optional
from gradops_utils.conv.problem import Problem
from gradops_utils.conv.tensors import in_format

from ._shapes import as_nchw, as_nhwc, channels_last
from ._staged import Staged, scaled_weight

_ALIGNMENT = 32
"""In bytes. Torch asks cuDNN for another kernel if a tensor has less."""


class DeclinedWarning(UserWarning):
    """cuDNN's fused kernel cannot run a layer, or would get it wrong."""


class Cudnn:
    """`default` runs a layer that fails the probe. Tuning then finds nothing to gain here."""

    def __init__(self, problem: Problem, default: Staged) -> None:
        self._problem, self._default = problem, default
        stride, padding, dilation, groups, _ = problem.geometry
        self._steps = stride, padding[:2], dilation, groups
        self._thread = threading.local()  # Torch keeps its choices of kernels for each thread.

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Optional,
        scale: Optional,
        residual: Optional,
        relu: bool,
    ) -> Tensor:
        if not self._is_trusted(x):
            return self._default.conv2d(x, weight, bias, scale, residual, relu)
        return self._fused(x, scaled_weight(weight, scale, x), bias, residual)

    def _fused(self, x: Tensor, weight: Tensor, bias: Optional, residual: Optional) -> Tensor:
        x, weight = _dense(x), _dense(weight)
        bias = None if bias is None else _aligned(bias.to(x.dtype).contiguous())
        if residual is None:
            y = torch.cudnn_convolution_relu(x, weight, bias, *self._steps)
        else:
            y = torch.cudnn_convolution_add_relu(x, weight, _dense(residual), 1, bias, *self._steps)
        return as_nhwc(in_format(y, channels_last=True))

    def _is_trusted(self, x: Tensor) -> bool:
        if not hasattr(self._thread, "fault"):
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return False  # The probe would synchronise.
            self._thread.fault = fault = self._fault(x)
            if fault:
                message = f"cuDNN's fused convolution {fault}, so the default engine runs instead"
                warnings.warn(message, DeclinedWarning, stacklevel=1)
        return self._thread.fault is None

    def _fault(self, like: Tensor) -> str | None:
        problem = self._problem
        x, weight = like.new_empty(like.shape), like.new_ones(channels_last(problem.weight))
        bias, has_residual = like.new_zeros(problem.weight[0]), "residual" in problem.epilogue
        residual = like.new_zeros(channels_last(problem.output)) if has_residual else None

        def result_of(value: float) -> Tensor:
            return self._fused(x.fill_(value), weight, bias, residual)

        try:
            if result_of(torch.inf).isfinite().all():
                return "loses infinities"
            if not result_of(torch.nan).isnan().any():
                return "loses NaN"
            # Without a residual, ATen adds zero times the unwritten result. The allocator is
            # likely to give it the memory of those NaNs.
            return "reads unwritten memory" if result_of(0).any() else None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"failed ({error})"


def _dense(tensor: Tensor) -> Tensor:
    return in_format(as_nchw(_aligned(tensor.contiguous())), channels_last=True)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
