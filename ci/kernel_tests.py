"""A package's tests, on each set of kernels. One process can load only one set."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

from . import builds
from .environment import Environment
from .layout import import_name, tests_of

ISAS = ["avx512", "avx2", "baseline"]
HOST_ORDERS = ["cuda-host", "cuda-host-descending"]
EMULATED = "avx512-emulated"  # A build of its own, so only on request.

_KERNELS = "--kernels="
# Only the kernels are of interest, and they keep nothing between calls.
_ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:quarantine_size_mb=16"
    ":allocator_may_return_null=1"  # As without it, so that torch can raise.
)


def run(env: Environment, package: str) -> None:
    best, *lesser = _runnable_isas(env, package)
    chosen = _chosen_kernels(env.session, ["native", *HOST_ORDERS, "reference", *lesser])
    tests = [*tests_of(package), *_pytest_arguments(env.session)]
    if "native" in chosen:
        env.session.log(f"The native kernels are {best}")
        env.pytest(*tests)
    if EMULATED in chosen:
        libraries = builds.emulated_avx512(env, package)
        env.pytest(f"{_KERNELS}{EMULATED}", f"--libraries={libraries}", *tests)

    options = {each: [f"{_KERNELS}{each}"] for each in chosen if each not in ("native", EMULATED)}
    for kernels in filter(options.__contains__, HOST_ORDERS):
        options[kernels].append(f"--libraries={builds.cuda_on_host(env, package)}")
        if kernels.endswith("descending"):
            # A race depends on the shape, and these two have all kinds. `sanitizers` runs the rest.
            options[kernels] += ["-k", "test_accuracy or test_random"]

    # Side by side, since starting workers for each would take about as long as its tests.
    def run_one(kernels: str) -> None:
        output = env.pytest(*options[kernels], *tests, alone=False)
        env.session.log(f"{kernels}: {output.splitlines()[-1]}")

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
        list(pool.map(run_one, options))


def run_sanitized(env: Environment, package: str, *selection: str) -> None:
    # Python is not instrumented, so ASan is preloaded, with the library whose `throw` it wraps.
    compiler = os.environ.get("CXX", "c++")
    preload = [
        env.run(compiler, f"-print-file-name={name}", quiet=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # ASan wraps `dlopen`, which then ignores the path where cuDNN keeps its parts.
    cudnn = builds.toolchain(package).get("CUDNN_ROOT", os.environ.get("CUDNN_ROOT"))
    search = cudnn and str(Path(cudnn, "lib")), os.environ.get("LD_LIBRARY_PATH")
    for kernels in _chosen_kernels(env.session, [*_runnable_isas(env, package), HOST_ORDERS[1]]):
        if kernels in ISAS:
            libraries = builds.sanitized_cpu(env, package, kernels)
        elif kernels == EMULATED:
            libraries = builds.emulated_avx512(env, package, sanitize=True)
        else:
            libraries = builds.cuda_on_host(env, package, sanitize=True)
        env.pytest(
            *(f"{_KERNELS}{kernels}", f"--libraries={libraries}", "--capture=sys"),
            *(*selection, *tests_of(package), *_pytest_arguments(env.session)),
            LD_PRELOAD=" ".join(preload),
            LD_LIBRARY_PATH=os.pathsep.join(filter(None, search)),
            ASAN_OPTIONS=_ASAN_OPTIONS,
            UBSAN_OPTIONS="print_stacktrace=1",
        )


def build_info(env: Environment, package: str, key: str) -> str:
    name = import_name(package)
    return env.evaluate(name, f"{name}.build_info()[{key!r}] or ''")


def report_skips(env: Environment, package: str) -> None:
    name = import_name(package)
    facts = f"{name}.build_info()['cuda_version'], torch.cuda.is_available()"
    cuda_version, has_gpu = env.evaluate(f"{name}, torch", facts).split()
    if cuda_version == "None":
        env.session.warn(f"Skipped building the CUDA library of {package}: {builds.why_no_cuda()}")
    if has_gpu != "True":
        env.session.warn("Nothing ran on a GPU: torch sees none")


def _runnable_isas(env: Environment, package: str) -> list[str]:
    best = ISAS.index(build_info(env, package, "cpu_isa"))
    for isa in ISAS[:best]:
        env.session.warn(f"Skipped the {isa} kernels: this CPU cannot run them")
    return ISAS[best:]


def _chosen_kernels(session: nox.Session, usual: list[str]) -> list[str]:
    named = [arg.removeprefix(_KERNELS) for arg in session.posargs if arg.startswith(_KERNELS)]
    available = [*usual, EMULATED]
    if unknown := set(named) - set(available):
        session.error(f"The kernels here are {available}, and not {sorted(unknown)}")
    return named or usual


def _pytest_arguments(session: nox.Session) -> list[str]:
    return [arg for arg in session.posargs if not arg.startswith(_KERNELS)]
