"""Every task, most once for each package: `nox -s tests`, or `nox -s "tests(aggregation)"`.

Arguments after `--` go to the tool. `utils` stands for all that is shared. To `tests`, `fuzz`
and `sanitizers`, any number of `--kernels=NAME` select among their pytest runs.
"""

import argparse
import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import nox

sys.path.insert(0, str(Path(__file__).parent))

from ci import aarch64, builds, demo, index, kernel_tests, matrix, tools, versions, wheels
from ci.environment import ENVIRONMENTS, Environment
from ci.gpu import bundle
from ci.layout import BUILD, OP_PACKAGES, PACKAGES, ROOT, tests_of

nox.options.default_venv_backend = "none"  # See ci/environment.py.
nox.options.sessions = ["lint", "types", "tests"]

Task = Callable[..., None]

MODEL_LIBRARIES = "timm==1.0.32", "transformers==5.27.1"
TOOL_LIBRARIES = (
    *("onnx==1.24.0", "onnxruntime==1.32.0", "onnxscript==0.7.2", "opacus==1.6.0"),
    *("torchao==0.18.0", "torchrl==0.15.0", "lightning==2.6.6", "pytorch-forecasting==1.8.0"),
)
JAX = "jax==0.10.2"
RL_LIBRARIES = "sb3-contrib==2.9.2", "stable-baselines3==2.9.2"


def task(name: str | None = None, **each: Iterable[str]) -> Callable[[Task], Task]:
    """A session, for each value of its argument. What the machine lacks skips it, but fails CI."""

    def register(function: Task) -> Task:
        @functools.wraps(function)
        def guarded(session: nox.Session, **arguments: str) -> None:
            try:
                function(session, **arguments)
            except tools.Unavailable as reason:
                (session.error if os.environ.get("CI") else session.skip)(f"cannot run: {reason}")

        result: Any = guarded
        for argument, values in each.items():
            result = nox.parametrize(argument, list(values), ids=list(values))(result)
        return nox.session(name=name)(result)

    return register


@task(package=PACKAGES)
def lint(session: nox.Session, package: str) -> None:
    """ruff, clang-format, and the rules of versions. With `-- --fix`, it rewrites the files."""
    env, fix = Environment.named(session, "lint"), "--fix" in session.posargs
    shared = package == "utils"
    tooling = ["noxfile.py", "ci", "ci/gpu-check", "tests"] if shared else []
    python = [f"packages/{package}", *tooling]
    folders = (
        ["packages/utils/include", "packages/utils/csrc", "tests"]
        if shared
        else [f"packages/{package}/{part}" for part in ("csrc", "tests")]
    )
    patterns = ["*.h", "*.cpp", "*.cuh", "*.cu"]
    cpp = [path for folder in folders for p in patterns for path in Path(folder).rglob(p)]
    env.run("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *cpp)
    env.run("ruff", "format", *([] if fix else ["--check"]), *python)
    env.run("ruff", "check", *(["--fix"] if fix else []), *python)
    if faults := list(versions.faults(ROOT, package)):
        session.error("\n".join(faults))


@task()
def workflows(session: nox.Session) -> None:
    """actionlint, on the GitHub workflows."""
    checker = f"-shellcheck={tools.program('shellcheck')}"
    session.run(tools.program("actionlint"), checker, *ROOT.glob(".github/workflows/*.yml"))


@task(package=PACKAGES)
def types(session: nox.Session, package: str) -> None:
    """mypy on everything but the tests."""
    folders = [Path("packages", package, name) for name in ("src", "benchmarks", "examples")]
    tooling = ["noxfile.py", "ci", "ci/gpu-check"] if package == "utils" else []
    sources = [str(folder) for folder in folders if folder.exists()] + tooling
    imported = [*(f"packages/{each}/src" for each in PACKAGES), "packages/utils/benchmarks"]
    Environment.named(session).run("mypy", *sources, MYPYPATH=os.pathsep.join(imported))


@task(package=PACKAGES)
def tests(session: nox.Session, package: str) -> None:
    """The tests: on each instruction set, on the host-run CUDA kernels, and on any GPU."""
    env = Environment.named(session)
    builds.install(env, package)
    if package == "utils":
        env.pytest("packages/utils/tests", "tests/cuda_host", "tests/ci", *session.posargs)
    else:
        kernel_tests.run(env, package)
        kernel_tests.report_skips(env, package)


@task(package=OP_PACKAGES)
def sanitizers(session: nox.Session, package: str) -> None:
    """The kernel tests under ASan and UBSan: on the CPU kernels, and the host-run CUDA kernels."""
    env = Environment.named(session)
    builds.install(env, package)
    kernel_tests.run_sanitized(env, package, "-m", "not revalued")


@task(package=OP_PACKAGES)
def fuzz(session: nox.Session, package: str) -> None:
    """Random calls, valid and not, under the sanitizers. `-- --fuzz=N` sets their number."""
    env = Environment.named(session)
    builds.install(env, package)
    kernel_tests.run_sanitized(env, package, "-m", "fuzz", "--fuzz=2500")


@task(package=OP_PACKAGES)
def huge(session: nox.Session, package: str) -> None:
    """Tensors of more than 2**31 elements."""
    env = Environment.named(session)
    builds.install(env, package)
    env.pytest(*tests_of(package), "--huge", "-m", "huge", "--numprocesses=0", *session.posargs)


@task(package=OP_PACKAGES)
def endurance(session: nox.Session, package: str) -> None:
    """10,000 training steps, which must leak nothing."""
    env = Environment.named(session)
    builds.install(env, package)
    env.pytest(*tests_of(package), "--endurance", "-m", "endurance", "-rP", *session.posargs)


@task("cuda-torch", package=OP_PACKAGES)
def cuda_torch(session: nox.Session, package: str) -> None:
    """The checkout's own build, under a CUDA build of another torch."""
    matrix.test_checkout(session, [package])


@task()
def together(session: nox.Session) -> None:
    """`cuda-torch`, with all the packages in one process."""
    matrix.test_checkout(session, OP_PACKAGES)


@task()
def zoo(session: nox.Session) -> None:
    """`fuse` on models from timm, torchvision and transformers."""
    with matrix.checkout_installed(session, ["nhwc-conv"]) as env:
        env.pip("install", "--no-compile", *MODEL_LIBRARIES)
        env.pytest("tests/zoo", *session.posargs)


@task("tools")
def other_tools(session: nox.Session) -> None:
    """Converted and fused models in exporters, quantizers, tracers and other libraries."""
    with matrix.checkout_installed(session, OP_PACKAGES) as env:
        env.pip("install", "--no-compile", *MODEL_LIBRARIES, *TOOL_LIBRARIES, *RL_LIBRARIES)
        env.pytest("tests/tools", *session.posargs)


@task("wheels", package=OP_PACKAGES)
def build_wheels(session: nox.Session, package: str) -> None:
    """The sdist, and from it the audited wheels. `-- cpu`, `cu12` or `cu13` builds only those."""
    if unknown := set(session.posargs) - set(wheels.VARIANTS):
        session.error(f"The variants are {list(wheels.VARIANTS)}, and not {sorted(unknown)}")
    for variant in session.posargs or wheels.VARIANTS:
        session.log(wheels.wheel(session, package, variant).relative_to(ROOT))


@task("matrix", leg=matrix.LEGS)
def run_matrix(session: nox.Session, leg: str) -> None:
    """The same wheels on each leg of ci/matrix.toml."""
    matrix.run(session, leg)


@task("aarch64", package=OP_PACKAGES)
def cross_compile(session: nox.Session, package: str) -> None:
    """Cross-compiles the CPU kernels, and runs `python -m gradops_utils` on them in QEMU."""
    aarch64.check(session, package)


@task()
def installs(session: nox.Session) -> None:
    """Every way to install a package, each in a clean environment."""
    files = [wheels.wheel(session, package) for package in PACKAGES]
    Environment.named(session, "packaging").run(
        *("pytest", "-q", "--numprocesses=auto", "--maxprocesses=4", "tests/install"),
        *("-o", "addopts=", *session.posargs),  # The usual options need torch.
        GRADOPS_BASE_PYTHON=str(Environment.named(session, "bare").python),
        GRADOPS_FILES=os.pathsep.join(map(str, [*files, *wheels.STORE.glob("*/sdist/*")])),
        quiet=False,
        **wheels.shared_objects(),
    )


@task()
def release(session: nox.Session) -> None:
    """`-- <package>-vX.Y.Z`: builds, audits and tests that release, into dist/<tag>."""
    tag, *options = session.posargs or [""]
    try:
        package = versions.package_to_release(ROOT, tag)
    except versions.Refused as reason:
        session.error(f"refused: {reason}")
    folder = ROOT / "dist" / tag
    shutil.rmtree(folder, ignore_errors=True)
    matrix.test_release(session, package, options)
    wheels.gather(session, package, folder)
    session.log(f"The release is in {folder.relative_to(ROOT)}")


@task("index")
def build_index(session: nox.Session) -> None:
    """Adds releases to a static package index for each variant. See `-- --help`."""
    parser, dist = argparse.ArgumentParser(prog="nox -s index --"), ROOT / "dist"
    parser.add_argument("releases", nargs="*", type=Path, help="their folders (all in dist)")
    parser.add_argument("--into", type=Path, default=dist / "index", help="its folder (dist/index)")
    options, caller = parser.parse_args(session.posargs), Path(session.invoked_from)
    root, releases = caller / options.into, [caller / folder for folder in options.releases]
    try:
        index.update(root, releases or sorted(dist.glob("*-v*/")))
    except versions.Refused as reason:
        session.error(f"refused: {reason}")
    session.log(f"To use it: pip install --index-url {root.resolve().as_uri()}/VARIANT PACKAGE")


@task("gpu-wheels")
def gpu_wheels(session: nox.Session) -> None:
    """The folder for `ci/gpu-check --wheels`, build/gpu-wheels. `-- cu12` is for CUDA 12."""
    variant, *others = session.posargs or ["cu13"]
    if others or not wheels.VARIANTS.get(variant):
        session.error(f"Name one CUDA variant of {list(wheels.VARIANTS)}, not {session.posargs}")
    session.log(f"The wheels are in {bundle.gather(session, variant).relative_to(ROOT)}")


@task("gpu-rehearsal")
def gpu_rehearsal(session: nox.Session) -> None:
    """ci/gpu-check on the host-run kernels, from `gpu-wheels` and torch alone. See `-- --help`."""
    ncu = tools.program("ncu", "nsight-compute")
    sanitizer = tools.program("compute-sanitizer", "cuda-sanitizer-api>=13")
    folder = bundle.gather(session, "cu13")
    for package in OP_PACKAGES:
        builds.cuda_on_host(Environment.named(session), package)
    with Environment.named(session, "torch2.11").clean() as env:
        path = os.pathsep.join([os.environ["PATH"], str(ncu.parent), str(sanitizer.parent)])
        options = "--rehearse", "--again", "--minutes=240", f"--wheels={folder}", *session.posargs
        env.run("python", "ci/gpu-check", BUILD / "rehearsal", *options, quiet=False, PATH=path)


@task(package=OP_PACKAGES)
def benchmarks(session: nox.Session, package: str) -> None:
    """Time and memory against stock torch, into build/benchmarks. See `-- --help`."""
    env = Environment.named(session)
    builds.install(env, package)
    with env.clean() as with_peers:
        if (ROOT / "packages" / package / "benchmarks/jax_peers.py").exists():
            with_peers.pip("install", "--no-compile", JAX)
        with_peers.run("python", f"packages/{package}/benchmarks/run.py", *session.posargs)


@task()
def calls(session: nox.Session) -> None:
    """The cost of a call on tiny tensors, against stock torch."""
    _benchmark_all_packages(session, "calls.py")


@task()
def sweep(session: nox.Session) -> None:
    """The drop-ins' worst cases against stock, over real models' layers. See `-- --help`."""
    _benchmark_all_packages(session, "sweep.py")


@task()
def threads(session: nox.Session) -> None:
    """How many of 64 threads each op keeps busy, and its memory. See `-- --help`."""
    _benchmark_all_packages(session, "threads.py")


@task()
def publish(session: nox.Session) -> None:
    """`-- FILE...`: puts those results of benchmarks in the manuals' tables and plots."""
    files = [Path(session.invoked_from, name) for name in session.posargs]
    Environment.named(session).run("python", "packages/utils/benchmarks/publish.py", *files)


def _benchmark_all_packages(session: nox.Session, script: str) -> None:
    env = Environment.named(session)
    for package in OP_PACKAGES:
        builds.install(env, package)
    env.run("python", f"packages/utils/benchmarks/{script}", *session.posargs)


@task(package=[p for p in OP_PACKAGES if (ROOT / "packages" / p / "benchmarks/models.py").exists()])
def models(session: nox.Session, package: str) -> None:
    """Training steps of whole models, into build/benchmarks. See `-- --help`."""
    # torchvision needs a CUDA build of torch.
    packages = [package, "nhwc-conv"] if package == "aggregation" else [package]
    with matrix.checkout_installed(session, packages) as env:
        env.pip("install", "timm", "opacus==1.6.0", "scikit-learn", "matplotlib")
        env.run("python", f"packages/{package}/benchmarks/models.py", *session.posargs)


@task("demo", package=OP_PACKAGES)
def run_demo(session: nox.Session, package: str) -> None:
    """The package's demo, on kernels that are built for this machine alone."""
    with demo.installed(Environment.named(session), package) as env:
        env.run("python", f"packages/{package}/examples/demo.py", *session.posargs)


@task()
def ppo(session: nox.Session) -> None:
    """sb3-contrib's RecurrentPPO on cudnn-rnn's `resets`, beside stock. See `-- --help`."""
    builder = Environment.named(session)
    builds.install(builder, "cudnn-rnn")
    with builder.clean() as env:
        env.pip("install", "--no-compile", *RL_LIBRARIES)
        env.run("python", "packages/cudnn-rnn/examples/recurrent_ppo.py", *session.posargs)


@task(environment=[*ENVIRONMENTS, "cuda-torch"])
def environment(session: nox.Session, environment: str) -> None:
    """Sets an environment up ahead of the sessions that need it."""
    Environment.named(session, matrix.CHECKOUT_LEG if environment == "cuda-torch" else environment)
