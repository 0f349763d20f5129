"""Which engine does a job. On the CPU these lines are measured. For CUDA, see docs/gpu.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

import torch

from gradops_utils._torch_internals import onednn_takes_bfloat16
from gradops_utils.conv.engines import check_engine, runs_by_winograd
from gradops_utils.conv.geometry import Geometry, Shape
from gradops_utils.conv.onednn import upsets_onednn

from . import _aten, _gram, _native, _patches

Result = Literal["output", "grad_input", "grad_weight", "per_sample", "norm"]


@dataclass(frozen=True)
class Job:
    result: Result
    input: Shape
    weight: Shape
    output: Shape
    geometry: Geometry
    dtype: torch.dtype
    channels_last: bool
    has_onednn: bool

    @property
    def inputs(self) -> int:
        """Channels in each group, like the next."""
        return self.weight[1]

    @property
    def outputs(self) -> int:
        return self.weight[0] // self.geometry.groups

    @property
    def is_plain_3x3(self) -> bool:
        return tuple(self.weight[2:]) == (3, 3) and max(self.geometry.dilation) == 1

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.weight[2:]) == 1 and not self.is_strided

    @property
    def is_strided(self) -> bool:
        return max(self.geometry.stride) > 1


def _on_cpu(job: Job) -> ModuleType:
    if job.result == "norm" and job.dtype != torch.float64 and _has_small_grams(job):
        return _gram
    if job.result in ("per_sample", "norm"):
        return _native
    # For these, torch unfolds the whole input.
    takes_dtype = job.dtype == torch.float32 or (
        job.dtype == torch.bfloat16 and onednn_takes_bfloat16()
    )
    if not (job.has_onednn and takes_dtype):
        return _native

    if upsets_onednn(job.input[2:], job.weight[2:], job.geometry):
        return _native

    is_bfloat16, groups = job.dtype == torch.bfloat16, job.geometry.groups
    if groups > 1 and job.inputs == job.outputs == 1:
        # oneDNN's best case, where ours would have to pack.
        if job.channels_last and job.is_plain_3x3 and (is_bfloat16 or groups % 16):
            wins = job.result == "grad_input" and (job.is_strided or not is_bfloat16)
            return _native if wins else _aten
        return _native
    # oneDNN fills a vector with the channels of one group. In bfloat16 it multiplies twice as fast.
    most = 4 if is_bfloat16 and job.result != "grad_weight" else 16
    if groups > 1 and max(job.inputs, job.outputs) <= most:
        return _native
    if (job.outputs if job.result == "output" else job.inputs) <= 4:
        return _native
    # Setting oneDNN up would take longer than the work.
    if math.prod(job.output) * math.prod(job.weight[1:]) <= 2**23:
        return _native
    if is_bfloat16:
        return _aten
    if _suits_winograd(job) or job.geometry.padding_mode != "zeros":
        return _native
    # Both now multiply at about the processor's peak, while our weights stay in the L2 cache. But
    # oneDNN first reorders contiguous tensors whole, and is slower at weight gradients. A 1x1 layer
    # is over so soon that setting oneDNN up tells.
    is_small = len(job.weight) < 5 and job.outputs * math.prod(job.weight[1:]) <= 2**18
    wins = job.result == "grad_weight" or not job.channels_last or job.is_pointwise
    return _native if is_small and wins else _aten


def _suits_winograd(job: Job) -> bool:
    """The transformed weights must stay cached."""
    is_cached = job.result == "grad_weight" or job.inputs * job.outputs <= 256 * 256
    return is_cached and runs_by_winograd(job.weight, job.output, job.geometry)


def _has_small_grams(job: Job) -> bool:
    """Compares float32 multiplications, with what `_gram` does besides counted as channels."""
    pixels, taps = math.prod(job.output[2:]), math.prod(job.weight[2:])
    padded = math.prod(job.geometry.padded_size(job.input[2:]))
    grams = 5 * (padded**2 * (job.inputs + 64) + pixels**2 * (job.outputs + 64))
    overhead = 3e7 / max(job.output[0] * job.geometry.groups, 1)
    return grams + overhead < (pixels + 16) * taps * job.inputs * job.outputs


def _on_cuda(job: Job) -> ModuleType:
    is_depthwise = job.geometry.groups > 1 and job.inputs == 1
    if job.result in ("per_sample", "norm"):
        return _native if is_depthwise else _patches
    # cuDNN has kernels of its own for these, which run near the speed of memory.
    is_small = len(job.weight) == 4 and max(job.weight[2:]) <= (7 if job.dtype.itemsize == 2 else 5)
    suits_cudnn = job.channels_last and is_small and max(job.geometry.dilation) == 1
    return _native if is_depthwise and not suits_cudnn else _aten


_TABLES: dict[str, Callable[[Job], ModuleType]] = {"cpu": _on_cpu, "cuda": _on_cuda}


def choose(engine: str, device: torch.device, job: Job | None = None) -> ModuleType:
    """Without a job, for a bias gradient, which is native wherever it can be."""
    check_engine(engine, device)
    if engine != "auto":
        return _native if engine == "native" else _aten
    backend = _native.extension.backend(device)
    if backend is None:
        return _aten
    return _native if job is None else _TABLES[backend](job)
