"""Cross-compiles the CPU kernels for aarch64, and runs their checks under emulation."""

import shutil
import tempfile
from pathlib import Path

import nox

from . import audit, tools, wheels

_PYTHON = "3.11"
# The last release whose aarch64 wheel has no CUDA. pip would choose its needs for this machine.
_TORCH = ["torch==2.10.0", "filelock", "fsspec", "jinja2", "markupsafe", "mpmath<1.4", "networkx"]
_TORCH += ["numpy", "sympy", "typing-extensions"]


def check(session: nox.Session, package: str) -> None:
    cross = tools.conda_forge(
        "aarch64-compiler", "gxx_impl_linux-aarch64=14", "qemu-execve-aarch64"
    )
    python = tools.conda_forge(
        "aarch64-python", f"python={_PYTHON}", "libstdcxx", platform="linux-aarch64"
    )
    torch = tools.pip_target(
        "aarch64-torch",
        *_TORCH,
        *(f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 28)),
        *(f"--python-version={_PYTHON}", "--only-binary=:all:"),
    )
    settings = {
        "CXX": str(cross / "bin/aarch64-conda-linux-gnu-g++"),
        "CMAKE_ARGS": "-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "GRADOPS_CUDA": "off",
        "PYTHONPATH": str(torch),
    }
    with (
        wheels.built(session, wheels.sdist(session, package), **settings) as wheel,
        tempfile.TemporaryDirectory() as site,
    ):
        for archive in wheel, wheels.wheel(session, "utils"):
            shutil.unpack_archive(archive, site, "zip")
        (library,) = Path(site).rglob("*.so")
        # Only the symbols, since conda-forge's compiler gives all that it links a search path.
        if faults := list(audit.symbol_faults(library)):
            session.error("\n".join(faults))
        session.run(
            *(cross / "bin/qemu-execve-aarch64", "-cpu", "neoverse-n1"),
            *("-L", cross / "aarch64-conda-linux-gnu/sysroot"),
            *("-E", f"LD_LIBRARY_PATH={python / 'lib'}"),
            *(python / "bin/python", "-m", "gradops_utils"),
            env={"PYTHONPATH": f"{site}:{torch}"},
        )
