"""What the machine has, found before any time goes into building."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from .. import tools

# In a process of its own, which lets go of the GPU again.
_ASK_TORCH = """
import json, torch
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps([torch.__version__, torch.version.cuda, gpu and [gpu.name, gpu.major, gpu.minor]]))
"""
_MODULES = {"tests": ["pytest"], "sanitizer": ["pytest"], "benchmarks": ["matplotlib"]}


@dataclass(frozen=True)
class Machine:
    description: str
    arch: str
    nvcc: Path
    sanitizer: Path | None


def survey(stages: Collection[str], rehearse: bool) -> Machine:
    modules = ["torch", "scikit_build_core", *(m for s in stages for m in _MODULES.get(s, ()))]
    missing = [name for name in dict.fromkeys(modules) if find_spec(name) is None]
    missing += [name for name in ("cmake", "ninja") if not shutil.which(name)]
    if missing:
        raise tools.Unavailable(f"{sys.executable} has no {', '.join(missing)}")

    answer = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True)
    if answer.returncode:
        raise tools.Unavailable(f"torch does not work:\n{answer.stderr}")
    torch, cuda, gpu = json.loads(answer.stdout.splitlines()[-1])
    if gpu is None and not rehearse:
        raise tools.Unavailable(f"torch {torch} sees no GPU; --rehearse needs none")
    nvcc = _nvcc_for(cuda)

    name, *capability = ["no GPU: a rehearsal on the host-run kernels", 9, 0] if rehearse else gpu
    arch = "{}.{}".format(*capability)
    software = f"Python {platform.python_version()}, torch {torch}, nvcc {tools.cuda_version(nvcc)}"
    search = os.pathsep.join([os.environ["PATH"], str(nvcc.parent), "/usr/local/cuda/bin"])
    sanitizer = shutil.which("compute-sanitizer", path=search)
    description = f"{name}, built for {arch}; {software}"
    return Machine(description, arch, nvcc, Path(sanitizer) if sanitizer else None)


def _nvcc_for(cuda: str | None) -> Path:
    for nvcc in tools.local_nvccs():
        if cuda is None or tools.major(tools.cuda_version(nvcc)) == tools.major(cuda):
            return nvcc
    raise tools.Unavailable(f"there is no nvcc for torch's CUDA {cuda}; set CUDA_HOME")
