"""The builds that sessions need. Each keeps its folder under build/, to rebuild quickly."""

import os
import shutil
from pathlib import Path

from environment import BUILD, ROOT, Environment

# A user's newer compiler may have new warnings, so only CI makes them errors.
STRICT = f"GRADOPS_STRICT={'ON' if os.environ.get('CI') else 'OFF'}"
CUDNN = "==9.24.0.43"


def import_name(package: str) -> str:
    return "gradops_utils" if package == "utils" else package.replace("-", "_")


def provide_cudnn(env: Environment, package: str) -> None:
    """Its wheel is large, so only a package that calls it gets it, and only where there is nvcc."""
    nvcc = shutil.which("nvcc", path=f"{os.environ['PATH']}{os.pathsep}/usr/local/cuda/bin")
    if (
        nvcc
        and os.environ.get("GRADOPS_CUDA") != "off"
        and (ROOT / "packages" / package / "csrc/cudnn").is_dir()
    ):
        major = env.run(nvcc, "--version", quiet=True).split("release ")[1].split(".")[0]
        env.pip("install", "--no-deps", f"nvidia-cudnn-cu{major}{CUDNN}")


def wheel(env: Environment, package: str) -> Path:
    provide_cudnn(env, package)
    folder = BUILD / "wheels" / package
    shutil.rmtree(folder, ignore_errors=True)
    env.session.log(f"Building {package}; a first build of kernels takes a few minutes")
    env.pip(
        *("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder),
        ROOT / "packages" / package,
        SKBUILD_BUILD_DIR=str(BUILD / "cmake" / package),
        SKBUILD_CMAKE_DEFINE=STRICT,
    )
    (built,) = folder.glob("*.whl")
    return built


def install(env: Environment, package: str, builder: Environment | None = None) -> None:
    """Installs the package's wheel, with that of utils, as `builder` or else `env` builds them."""
    wheels = [wheel(builder or env, name) for name in dict.fromkeys(["utils", package])]
    env.pip("install", "--force-reinstall", "--no-deps", *wheels)


def cuda_on_host(env: Environment, package: str, *, sanitize: bool = False) -> Path:
    """The package's CUDA kernels on the host shim. Returns the folder for pytest's --libraries."""
    libraries = BUILD / ("cuda-host-sanitized" if sanitize else "cuda-host")
    defines = f"PACKAGE={package}", f"GRADOPS_SANITIZE={sanitize}"
    _cmake(env, ROOT / "tests/cuda_host", libraries / import_name(package), *defines)
    return libraries


def sanitized_cpu(env: Environment, package: str, isa: str) -> Path:
    """The package's CPU kernels under ASan and UBSan. Returns the folder for --libraries."""
    libraries = BUILD / "cpu-sanitized"
    source, build = ROOT / "packages" / package, libraries / import_name(package)
    _cmake(env, source, build, "GRADOPS_SANITIZE=ON", target=isa)
    return libraries


def _cmake(env: Environment, source: Path, build: Path, *defines: str, target: str = "all") -> None:
    flags = [f"-D{define}" for define in (*defines, STRICT, f"Python_EXECUTABLE={env.python}")]
    env.run("cmake", "-GNinja", "-S", source, "-B", build, *flags, quiet=True, GRADOPS_CUDA="off")
    env.run("cmake", "--build", build, "--target", target)
