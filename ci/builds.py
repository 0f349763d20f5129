"""The builds for working on a checkout. Each keeps its folder under build/, to rebuild quickly."""

import os
import shlex
import shutil
from pathlib import Path

from . import tools
from .environment import MATRIX, Environment
from .layout import BUILD, ROOT, calls_cudnn, import_name

DEFINES = (
    # A user's newer compiler may have new warnings, so only CI makes them errors.
    f"GRADOPS_STRICT={'ON' if os.environ.get('CI') else 'OFF'}",
    # All packages reach the shared C++ by one path, so that ccache compiles it once.
    f"GRADOPS_UTILS={ROOT / 'packages/utils'}",
)


def toolchain(package: str) -> dict[str, str]:
    """The variables that show CMake the compiler cache, nvcc and cuDNN."""
    variables, mode = tools.compiler_cache(), os.environ.get("GRADOPS_CUDA")
    nvcc = next(iter(tools.local_nvccs()), None)
    if nvcc is None and mode == "on":
        nvcc = tools.nvcc(MATRIX["variants"]["cu13"]["cuda"])
        variables["CUDA_HOME"] = str(next(nvcc.parents[1].glob("targets/*")))
    if nvcc and mode != "off":
        variables["CUDACXX"] = str(nvcc)
        if calls_cudnn(package) and "CUDNN_ROOT" not in os.environ:
            variables["CUDNN_ROOT"] = str(tools.cudnn(tools.cuda_version(nvcc)))
    return variables


def why_no_cuda() -> str:
    """Why `toolchain` names no nvcc."""
    return "GRADOPS_CUDA=off" if os.environ.get("GRADOPS_CUDA") == "off" else "no nvcc found"


def wheel(env: Environment, package: str) -> Path:
    folder = BUILD / "wheels" / package
    shutil.rmtree(folder, ignore_errors=True)
    env.session.log(f"Building {package}; a first build of kernels takes a few minutes")
    return build(env, package, folder, BUILD / "cmake" / package, **toolchain(package))


def build(
    env: Environment, package: str, folder: Path, cmake: Path, *defines: str, **variables: str
) -> Path:
    """Builds a wheel into an empty folder, and keeps the objects in `cmake`."""
    env.pip(
        *("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder),
        ROOT / "packages" / package,
        SKBUILD_BUILD_DIR=str(cmake),
        SKBUILD_CMAKE_DEFINE=";".join([*DEFINES, *defines]),
        **variables,
    )
    (built,) = folder.glob("*.whl")
    return built


def install(env: Environment, package: str) -> None:
    """Installs the package's wheel, with that of utils."""
    wheels = [wheel(env, name) for name in dict.fromkeys(["utils", package])]
    env.pip("install", "--force-reinstall", "--no-deps", *wheels)


def cuda_on_host(env: Environment, package: str, *, sanitize: bool = False) -> Path:
    """The package's CUDA kernels on the host shim. Returns the folder for pytest's --libraries."""
    libraries = BUILD / ("cuda-host-sanitized" if sanitize else "cuda-host")
    defines = f"PACKAGE={package}", f"GRADOPS_SANITIZE={sanitize}"
    _cmake(env, package, ROOT / "tests/cuda_host", libraries, *defines)
    return libraries


def sanitized_cpu(env: Environment, package: str, isa: str) -> Path:
    """The package's CPU kernels under ASan and UBSan. Returns the folder for --libraries."""
    libraries = BUILD / "cpu-sanitized"
    _cmake(env, package, ROOT / "packages" / package, libraries, "GRADOPS_SANITIZE=ON", target=isa)
    return libraries


def emulated_avx512(env: Environment, package: str, *, sanitize: bool = False) -> Path:
    """The package's AVX-512 kernels, for an AVX2 processor. Returns the folder for --libraries."""
    libraries = BUILD / ("avx512-emulated-sanitized" if sanitize else "avx512-emulated")
    header = shlex.quote(str(ROOT / "tests/support/avx512.h"))
    # Vectors wider than a register are passed in memory, of which GCC warns.
    flags = f"-std=c++20 -mavx2 -mfma -mf16c -Wno-psabi -include {header}"
    defines = f"CMAKE_CXX_FLAGS={flags}", "CMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG"
    source = ROOT / "packages" / package
    _cmake(env, package, source, libraries, *defines, f"GRADOPS_SANITIZE={sanitize}", target="avx2")
    return libraries


def bindings(env: Environment, package: str, against: Environment) -> None:
    """Compiles all that includes torch's headers for the CPU, with those of another environment."""
    folder, python = BUILD / "bindings" / against.folder.name, f"Python_EXECUTABLE={against.python}"
    _cmake(env, package, ROOT / "packages" / package, folder, python, target="cpu_ops")


def _cmake(
    env: Environment, package: str, source: Path, folder: Path, *defines: str, target: str = "all"
) -> None:
    cmake, variables = folder / import_name(package), toolchain(package) | {"GRADOPS_CUDA": "off"}
    flags = [f"-D{define}" for define in (f"Python_EXECUTABLE={env.python}", *DEFINES, *defines)]
    env.run("cmake", "-GNinja", "-S", source, "-B", cmake, *flags, quiet=True, **variables)
    env.run("cmake", "--build", cmake, "--target", target, quiet=True, **variables)
