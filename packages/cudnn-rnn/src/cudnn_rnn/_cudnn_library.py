"""Loads the binding to cuDNN, on top of the cuDNN that torch uses."""

import ctypes
from typing import Any

import torch

from gradops_utils import BuildInfo
from gradops_utils.loader import root_cause

from ._extension import extension


class RnnBuildInfo(BuildInfo):
    cudnn_problem: str | None


def _load() -> tuple[str | None, OSError | None]:
    """Why there is no binding, if there is none, and the error if it is broken."""
    path, version = extension.folder / "libcudnn_binding.so", None
    if problem := extension.build_info()["cuda_problem"]:
        return problem, None
    if not path.is_file():
        return "it was built without cudnn.h. Install NVIDIA's cuDNN wheel, and reinstall it", None
    try:
        cudnn: Any = torch.backends.cudnn
        version = cudnn.version() if cudnn.is_available() else None
        if version is None or version // 10_000 != 9:
            return f"it needs cuDNN 9, and this torch has {version or 'none'}", None
        # By its name alone, that is the one that torch has loaded. The binding links to none.
        ctypes.CDLL("libcudnn.so.9", ctypes.RTLD_GLOBAL)
        torch.ops.load_library(str(path))
    except (OSError, RuntimeError) as error:
        return f"its cuDNN binding failed to load: {root_cause(error)}", OSError(error)
    return None, None


PROBLEM, ERROR = _load()
VERSION: int = 0 if PROBLEM else torch.backends.cudnn.version()


def build_info() -> RnnBuildInfo:
    """What was built, and what of it this process loaded."""
    return RnnBuildInfo(**extension.build_info(), cudnn_problem=PROBLEM)
