"""The audit catches what it is for, in libraries that are made to be wrong."""

import json
import platform
import subprocess

import pytest

from ci import audit

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="wheels are for x86-64")

FLAGS = {"baseline": [], "avx2": ["-mavx2"], "avx512": ["-mavx512f"]}
ADD = """
using Floats = float __attribute__((vector_size(64)));
void add(Floats* a, const Floats* b) { *a += *b; }
"""
STABLE = 'extern "C" int aoti_torch_get_dim(); int f() { return aoti_torch_get_dim(); }'


def compile_library(path, source, *flags):
    command = "c++", "-shared", "-fPIC", "-O1", "-xc++", "-", "-o", path, *flags
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture
def lib(tmp_path):
    """That of a sound wheel without CUDA, unpacked in `tmp_path`."""
    folder = tmp_path / "package" / "lib"
    folder.mkdir(parents=True)
    (folder / "build.json").write_text(json.dumps({"cuda_version": "", "cuda_archs": []}))
    for isa, flags in FLAGS.items():
        compile_library(folder / f"lib{isa}.so", ADD + STABLE, *flags)
    return folder


def test_a_sound_wheel_passes(lib, tmp_path):
    assert audit.faults(tmp_path, None, calls_cudnn=False) == []


def test_a_cuda_wheel_that_silently_has_no_cuda(lib, tmp_path):
    (fault,) = audit.faults(tmp_path, "13.0", calls_cudnn=False)
    assert "cuda_kernels" in fault


@pytest.mark.parametrize(
    ("isa", "source", "flags", "fault"),
    [
        ("baseline", ADD, ["-mavx"], "libbaseline.so uses AVX,"),
        ("avx2", ADD, ["-mavx512f"], "libavx2.so uses AVX-512,"),
        ("baseline", "namespace at { int sum(); } int f() { return at::sum(); }", [], "_ZN2at3sum"),
        (
            "baseline",
            'extern "C" int Py_IncRef(); int f() { return Py_IncRef(); }',
            [],
            "Py_IncRef",
        ),
        (
            "baseline",
            'extern "C" int cudnnCreate(); int f() { return cudnnCreate(); }',
            [],
            "cudnn",
        ),
        ("baseline", ADD, ["-Wl,-rpath,/builder/torch/lib"], "/builder/torch/lib"),
        ("baseline", ADD, ["-Wl,--no-as-needed", "-lresolv"], "NEEDED libresolv"),
    ],
    ids=["avx", "avx512", "aten", "python", "cudnn", "rpath", "library"],
)
def test_faults(lib, tmp_path, isa, source, flags, fault):
    compile_library(lib / f"lib{isa}.so", source, *flags)
    (found,) = audit.faults(tmp_path, None, calls_cudnn=False)
    assert fault in found


def test_gpu_code_goes_as_far_as_the_toolkit_and_is_what_is_claimed():
    older = ["sm_75", "sm_80", "sm_86", "sm_90", "compute_90"]
    assert not list(audit.architecture_faults(set(older), older, "12.6"))
    (fault,) = audit.architecture_faults(set(older), older, "12.8")
    assert fault == "it has no code for ['sm_100', 'sm_120']"
    (fault,) = audit.architecture_faults(set(older), [*older, "sm_89"], "12.6")
    assert fault.startswith("it claims")
