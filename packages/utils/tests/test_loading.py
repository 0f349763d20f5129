"""A package whose libraries are missing or broken says so, with the cause."""

import json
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
    twice = extension.define(Twice)
    assert not extension.build_info()["cuda_loaded"]
    with pytest.raises(RuntimeError, match=r"failed to load: .*No such file") as caught:
        twice.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), torch.ones(1))
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.parametrize(
    ("built_with", "torch_has", "reason"),
    [
        ("13.0", "13.2", None),
        ("", "13.0", "it was built without CUDA"),
        ("13.0", None, "this torch was built without CUDA"),
        ("13.0", "12.8", "it was built with CUDA 13.0, and torch with CUDA 12.8"),
    ],
)
def test_cuda_must_match_in_its_major_version(built_with, torch_has, reason):
    assert loader.why_no_cuda(built_with, torch_has) == reason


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
