"""Which engine does a job. The benchmark's "routing" group has a shape on each side of each line."""

from types import ModuleType
from typing import Literal, NamedTuple

import torch

from gradops_utils._torch_internals import onednn_takes_bfloat16

from . import _aten, _native

Engine = Literal["auto", "native", "torch"]
ENGINES = ("auto", "native", "torch")


class Job(NamedTuple):
    result: Literal["output", "grad_input", "grad_weight", "per_sample", "grad_bias"]
    dtype: torch.dtype
    groups: int = 1
    inputs: int = 1
    """Channels in each group, like the next."""

    outputs: int = 1


def _is_native_faster_on_cpu(job: Job) -> bool:
    if job.result in ("per_sample", "grad_bias"):
        return True
    # For these torch unfolds the input.
    if job.dtype in (torch.float64, torch.float16):
        return True
    if job.dtype == torch.bfloat16 and not onednn_takes_bfloat16():
        return True
    # oneDNN fills a vector with one group's channels.
    if job.groups > 1 and max(job.inputs, job.outputs) <= 8:
        return True
    return job.result == "grad_input" and job.inputs <= 4


def _is_native_faster_on_cuda(job: Job) -> bool:
    return job.result == "grad_bias" or (job.groups > 1 and job.inputs == 1)


_RULES = {"cpu": _is_native_faster_on_cpu, "cuda": _is_native_faster_on_cuda}


def check_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, but is {engine!r}")


def choose(engine: str, job: Job, device: torch.device) -> ModuleType:
    check_engine(engine)
    backend = _native.extension.backend(device)
    if engine == "auto":
        return _native if backend and _RULES[backend](job) else _aten
    if engine == "native" and device.type not in _RULES:
        raise ValueError(f"engine='native' needs a CPU or CUDA tensor, but the device is {device}")
    return _native if engine == "native" else _aten
