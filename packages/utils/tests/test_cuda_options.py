"""GRADOPS_CUDA, on a machine without nvcc."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.once

SCRIPT = Path(__file__).parents[3] / "cmake" / "Cuda.cmake"
FIND_NOTHING = ["-DCMAKE_FIND_ROOT_PATH=/nowhere", "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY"]


@pytest.mark.parametrize(
    ("mode", "succeeds", "message"),
    [
        ("", True, "Skipping the CUDA kernels: no nvcc found"),
        ("auto", True, "Skipping the CUDA kernels: no nvcc found"),
        ("off", True, "Skipping the CUDA kernels: GRADOPS_CUDA=off"),
        ("on", False, "GRADOPS_CUDA=on, but there is no nvcc"),
        ("yes", False, "GRADOPS_CUDA must be auto, on or off"),
    ],
)
def test_modes(mode, succeeds, message):
    environment = {"PATH": os.environ["PATH"], "GRADOPS_CUDA": mode}
    command = ["cmake", *FIND_NOTHING, "-P", SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == succeeds
    assert message in result.stdout + result.stderr
