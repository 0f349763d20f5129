"""A package whose libraries are missing or broken says so, with the cause."""

import json
import subprocess
import sys
import types

import pytest
import torch

from gradops_utils import Extension, Operator, loader

pytestmark = pytest.mark.once


@pytest.fixture
def lib(request, tmp_path, monkeypatch):
    """The library folder of a package, named for the test, that has nothing in it yet."""
    package = types.ModuleType(request.node.name)
    package.__path__ = [str(tmp_path / "sources"), str(tmp_path / package.__name__)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    folder = tmp_path / package.__name__ / "lib"
    folder.mkdir(parents=True)
    return folder


def describe(lib, cuda_version=""):
    build = {"version": "1.0", "cuda_version": cuda_version, "cuda_archs": []}
    (lib / "build.json").write_text(json.dumps(build))


def test_unbuilt_sources(lib):
    with pytest.raises(ImportError, match="Install it with pip"):
        Extension(lib.parent.name)


def test_a_broken_cpu_library(lib):
    describe(lib)
    (lib / f"lib{loader.cpu_isa()}.so").write_text("not a library " * 100)
    with pytest.raises(ImportError, match=r"cannot load the CPU kernels .* invalid ELF header"):
        Extension(lib.parent.name)


def test_a_broken_cuda_library_never_falls_back(lib, monkeypatch):
    class Twice(Operator):
        schema = "twice(Tensor x) -> Tensor"
        fake = reference = staticmethod(lambda x: x + x)

    describe(lib, cuda_version="13.0")
    monkeypatch.setattr(loader, "load_cpu", lambda *_: None)
    monkeypatch.setattr(torch.version, "cuda", "13.1")
    extension = Extension(lib.parent.name)
    extension.define(Twice)
    twice = getattr(torch.ops, lib.parent.name).twice.default
    assert not extension.build_info()["cuda_loaded"]
    with pytest.raises(RuntimeError, match=r"failed to load: .*No such file") as caught:
        twice.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), torch.ones(1))
    assert isinstance(caught.value.__cause__, OSError)


def import_error(prelude):
    command = [sys.executable, "-c", f"import sys, types; {prelude}; import gradops_utils"]
    return subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]


def test_an_old_torch_is_refused_with_the_remedy():
    message = import_error("sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu')")
    assert message == (
        "ImportError: gradops needs torch 2.10 or later, but this is 2.9.1+cpu. "
        'Upgrade it: pip install "torch>=2.10"'
    )


def test_a_torch_without_its_cudnn_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object')")
    message = import_error(f"sys.path.insert(0, {str(tmp_path)!r})")
    assert "libcudnn.so.9" in message
    assert "pip install --force-reinstall" in message


@pytest.mark.parametrize(
    ("machine", "capability", "isa"),
    [
        ("x86_64", "AVX512", "avx512"),
        ("x86_64", "AVX2", "avx2"),
        ("x86_64", "DEFAULT", "baseline"),
        ("aarch64", "SVE256", "baseline"),
    ],
)
def test_the_instruction_set_is_torchs(machine, capability, isa, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert loader.cpu_isa() == isa
