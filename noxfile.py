"""Every task, once for each package: `nox -s tests`, or `nox -s "tests(aggregation)"`.

Arguments after `--` go to pytest, the benchmark or the demo. `utils` stands for all that is shared.
To `tests` and `sanitizers`, any number of `--kernels=NAME` select among their pytest runs.
"""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "ci"))

import builds
from environment import ENVIRONMENTS, ROOT, Environment

nox.options.default_venv_backend = "none"  # See ci/environment.py.
nox.options.sessions = ["lint", "types", "tests"]

PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
OP_PACKAGES = [package for package in PACKAGES if package != "utils"]
ISAS = ["avx512", "avx2", "baseline"]
HOST_ORDERS = ["cuda-host", "cuda-host-descending"]
KERNELS = "--kernels="
# Only the kernels are of interest, and they keep nothing between calls.
ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:quarantine_size_mb=16"
)

each_package = nox.parametrize("package", PACKAGES, ids=PACKAGES)
each_op_package = nox.parametrize("package", OP_PACKAGES, ids=OP_PACKAGES)


@nox.session
@each_package
def lint(session: nox.Session, package: str) -> None:
    """ruff and clang-format. With `-- --fix`, they rewrite the files."""
    env, fix = Environment(session, "lint"), "--fix" in session.posargs
    shared = package == "utils"
    python = [f"packages/{package}", *(["noxfile.py", "ci", "tests"] if shared else [])]
    folders = (
        ["packages/utils/include", "tests"]
        if shared
        else [f"packages/{package}/{part}" for part in ("csrc", "tests")]
    )
    patterns = ["*.h", "*.cpp", "*.cuh", "*.cu"]
    cpp = [path for folder in folders for p in patterns for path in Path(folder).rglob(p)]
    env.run("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *cpp)
    env.run("ruff", "format", *([] if fix else ["--check"]), *python)
    env.run("ruff", "check", *(["--fix"] if fix else []), *python)


@nox.session
@each_package
def types(session: nox.Session, package: str) -> None:
    """mypy on everything but the tests."""
    folders = [Path("packages", package, name) for name in ("src", "benchmarks", "examples")]
    tooling = ["noxfile.py", "ci"] if package == "utils" else []
    sources = filter(Path.exists, folders)
    Environment(session).run("mypy", *sources, *tooling, MYPYPATH="packages/utils/src")


@nox.session
@each_package
def tests(session: nox.Session, package: str) -> None:
    """The tests: on each instruction set, on the host-run CUDA kernels, and on any GPU."""
    env = Environment(session)
    builds.install(env, package)
    if package == "utils":
        env.run("pytest", "-q", "packages/utils/tests", "tests/cuda_host", *session.posargs)
        return
    best, *lesser = runnable_isas(env, package)
    session.log(f"The native kernels are {best}")
    for kernels in chosen_kernels(session, ["native", *lesser, "reference", *HOST_ORDERS]):
        on_host = kernels in HOST_ORDERS
        libraries = [f"--libraries={builds.cuda_on_host(env, package)}"] if on_host else []
        # A race depends on the shape, and these two have every kind. `sanitizers` runs the rest.
        shapes = ["-k", "test_accuracy or test_random"] if kernels.endswith("descending") else []
        run_tests(env, package, f"--kernels={kernels}", *libraries, *shapes)
    report_skips(env, package)


@nox.session(name="cuda-torch")
@each_op_package
def cuda_torch(session: nox.Session, package: str) -> None:
    """The same wheel under a CUDA build of another torch: autograd, compilation and loading."""
    env = Environment(session, "cuda-torch")
    builds.install(env, package, builder=Environment(session))
    if problem := build_info(env, package, "cuda_problem"):
        session.error(f"{package} has no CUDA kernels to load: {problem}")
    run_tests(env, package, "-m", "once and not example")


@nox.session
@each_op_package
def sanitizers(session: nox.Session, package: str) -> None:
    """The kernel tests under ASan and UBSan: on the CPU kernels, and the host-run CUDA kernels."""
    env = Environment(session)
    builds.install(env, package)
    # Python is not instrumented, so ASan is preloaded, with the library whose `throw` it wraps.
    compiler = os.environ.get("CXX", "c++")
    preload = [
        env.run(compiler, f"-print-file-name={name}", quiet=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # ASan wraps `dlopen`, which then ignores the path where cuDNN keeps its parts.
    cudnn = Path(env.evaluate("sysconfig", "sysconfig.get_path('purelib')"), "nvidia/cudnn/lib")
    search = filter(None, [str(cudnn), os.environ.get("LD_LIBRARY_PATH")])
    library_path = os.pathsep.join(search)
    for kernels in chosen_kernels(session, [*runnable_isas(env, package), "cuda-host-descending"]):
        if kernels in ISAS:
            libraries = builds.sanitized_cpu(env, package, kernels)
        else:
            libraries = builds.cuda_on_host(env, package, sanitize=True)
        run_tests(
            env,
            package,
            *(f"--kernels={kernels}", f"--libraries={libraries}", "--capture=sys"),
            *("-m", "not revalued"),
            LD_PRELOAD=" ".join(preload),
            LD_LIBRARY_PATH=library_path,
            ASAN_OPTIONS=ASAN_OPTIONS,
            UBSAN_OPTIONS="print_stacktrace=1",
        )


@nox.session
@each_op_package
def benchmarks(session: nox.Session, package: str) -> None:
    """Time and memory against stock torch, into build/benchmarks. See `-- --help`."""
    env = Environment(session)
    builds.install(env, package)
    env.run("python", f"packages/{package}/benchmarks/run.py", *session.posargs)


@nox.session
@each_op_package
def demo(session: nox.Session, package: str) -> None:
    """The package's demo."""
    env = Environment(session)
    builds.install(env, package)
    env.run("python", f"packages/{package}/examples/demo.py", *session.posargs)
    report_skips(env, package)


@nox.session
@nox.parametrize("name", list(ENVIRONMENTS), ids=list(ENVIRONMENTS))
def environment(session: nox.Session, name: str) -> None:
    """Sets an environment up ahead of the sessions that need it."""
    Environment(session, name)


def chosen_kernels(session: nox.Session, available: list[str]) -> list[str]:
    named = [arg.removeprefix(KERNELS) for arg in session.posargs if arg.startswith(KERNELS)]
    if unknown := set(named) - set(available):
        session.error(f"The kernels here are {available}, and not {sorted(unknown)}")
    return named or available


def run_tests(env: Environment, package: str, *options: str, **variables: str) -> None:
    paths = "tests/contract", f"packages/{package}/tests"
    extra = [arg for arg in env.session.posargs if not arg.startswith(KERNELS)]
    arguments = "-q", f"--package={package}", *options, *paths, *extra
    # Two threads each, so that work is still shared out, and no spinning, since cores are too.
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    parallel = "--numprocesses=auto", "--maxprocesses=4"
    env.run("pytest", *parallel, *arguments, quiet=False, **threads, **variables)


def build_info(env: Environment, package: str, key: str) -> str:
    name = builds.import_name(package)
    return env.evaluate(name, f"{name}.build_info()[{key!r}] or ''")


def runnable_isas(env: Environment, package: str) -> list[str]:
    best = ISAS.index(build_info(env, package, "cpu_isa"))
    for isa in ISAS[:best]:
        env.session.warn(f"Skipped the {isa} kernels: this CPU cannot run them")
    return ISAS[best:]


def report_skips(env: Environment, package: str) -> None:
    if not build_info(env, package, "cuda_version"):
        reason = "GRADOPS_CUDA=off" if os.environ.get("GRADOPS_CUDA") == "off" else "no nvcc found"
        env.session.warn(f"Skipped building the CUDA library of {package}: {reason}")
    if env.evaluate("torch", "torch.cuda.is_available()") != "True":
        env.session.warn("Nothing ran on a GPU: torch sees none")
