"""The pytest options that choose which kernels the tests run on, and their fixtures.

Only one library can serve an op's CPU key in a process, so each choice is a pytest run of its own.
"""

import itertools
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from .kernels import EMULATED, HOST_ORDERS, ISAS, use


def pytest_addoption(parser):
    group = parser.getgroup("gradops")
    group.addoption(
        "--kernels",
        default="native",
        choices=["native", *ISAS, EMULATED, *HOST_ORDERS, "reference"],
        help="what serves CPU tensors; tests marked `once` and GPU tests run only with `native`",
    )
    group.addoption(
        "--libraries",
        type=Path,
        help="load libraries from LIBRARIES/<import name>/ in place of the installed ones",
    )
    group.addoption("--package", action="append", help="hold only this package to the contract")
    group.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="run one in N of each test's cases; on the native kernels, only of the `costly`",
    )
    group.addoption(
        "--sample-seed", metavar="TEXT", help="draws the cases of --one-in; by default, the commit"
    )
    group.addoption(
        "--slice", type=fraction, default=(1, 1), metavar="K/N", help="every Nth test, from the Kth"
    )
    group.addoption(
        "--gpu",
        action="store_true",
        help="only what runs on a GPU; with --kernels=cuda-host, a rehearsal of that",
    )
    group.addoption("--huge", action="store_true", help="also fill tensors of over 2**31 elements")
    group.addoption("--endurance", action="store_true", help="also train for 10,000 steps")
    group.addoption("--fuzz", type=int, metavar="N", help="N cases of each test marked `fuzz`")


def fraction(text):
    first, step = map(int, text.split("/"))
    if not 1 <= first <= step:
        raise ValueError(text)
    return first, step


def pytest_configure(config):
    kernels, libraries = config.option.kernels, config.option.libraries
    if kernels in ISAS:
        assert "torch" not in sys.modules, "too late to choose an instruction set"
        os.environ["ATEN_CPU_CAPABILITY"] = ISAS[kernels]
    if kernels in (EMULATED, *HOST_ORDERS) and not libraries:
        raise pytest.UsageError(f"--kernels={kernels} needs --libraries; nox builds them")
    if kernels in HOST_ORDERS:
        os.environ["CUDA_HOST_ORDER"] = HOST_ORDERS[kernels]

    if config.option.one_in > 1 and config.option.sample_seed is None:
        command = ["git", "rev-parse", "--short=12", "HEAD"]
        config.option.sample_seed = subprocess.check_output(
            command, cwd=config.rootpath, text=True
        ).strip()

    if getattr(config.option, "numprocesses", None) and not hasattr(config, "workerinput"):
        return  # It only hands the tests out, and they can start sooner without torch.

    from gradops_utils import loader

    lacks_avx2 = kernels == EMULATED and loader.cpu_isa() == "baseline"
    if lacks_avx2 or (kernels in ISAS and loader.cpu_isa() != kernels):
        raise pytest.UsageError(f"this machine cannot run the {kernels} kernels")
    use(kernels, libraries)


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        for costly in "huge", "endurance":
            if item.get_closest_marker(costly) and not config.getoption(costly):
                return False
        if item.get_closest_marker("kernels") and config.option.kernels == "reference":
            return False
        if item.get_closest_marker("on_shim") and config.option.kernels not in HOST_ORDERS:
            return False
        # The shim takes no notice of torch's thread count.
        threads = item.callspec.params.get("threads", 1) if hasattr(item, "callspec") else 1
        if threads > 1 and config.option.kernels in HOST_ORDERS:
            return False
        if config.option.gpu:
            return "device" in item.fixturenames or item.get_closest_marker("gpu")
        return config.option.kernels == "native" or not item.get_closest_marker("once")

    selected = sample(list(filter(is_selected, items)), config.option)
    first, step = config.option.slice
    selected = selected[first - 1 :: step]
    kept = set(selected)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = selected


def pytest_terminal_summary(terminalreporter, config):
    one_in, seed = config.option.one_in, config.option.sample_seed
    if one_in > 1:
        terminalreporter.write_line(
            f"To draw these cases again: --one-in={one_in} --sample-seed={seed}"
        )


def sample(items, option):
    """At least one case of each test, and others on other kernels and at other commits."""
    one_in, kernels = option.one_in, option.kernels
    draw, kept = random.Random(f"{kernels} {option.sample_seed}"), set()
    for name, group in itertools.groupby(items, lambda item: item.originalname):
        cases = list(group)
        if kernels == "native":
            is_thinned = any(map(cases[0].get_closest_marker, ("costly", "in_ci")))
        else:  # Random shapes are most of what the CUDA kernels' indexing ever meets.
            is_thinned = not (kernels == "cuda-host" and name.startswith("test_random"))
        kept.update(draw.sample(cases, math.ceil(len(cases) / one_in)) if is_thinned else cases)
    return [item for item in items if item in kept]


def pytest_generate_tests(metafunc):
    import torch

    if "device" in metafunc.fixturenames:
        option, devices = metafunc.config.option, ["cpu"]
        if option.kernels == "native" and (option.gpu or torch.cuda.is_available()):
            devices = ["cuda"] if option.gpu else ["cpu", "cuda"]
        metafunc.parametrize("device", devices)
    if fuzz := metafunc.definition.get_closest_marker("fuzz"):
        seeds = range(metafunc.config.option.fuzz or fuzz.args[0])
        metafunc.parametrize("rng", seeds, indirect=True)


@pytest.fixture
def rng(request, seeded):
    """The generator of one case of a `fuzz` test. Each set of kernels gets other cases."""
    import torch

    generator = random.Random(f"{request.config.option.kernels} {request.param}")
    torch.default_generator.manual_seed(generator.getrandbits(32))
    return generator


@pytest.fixture
def gpu(request):
    """The device for a test that means nothing on another."""
    import torch

    if request.config.option.kernels in HOST_ORDERS:
        from .rehearsal import stand_ins

        with stand_ins():
            yield "cpu"
    elif request.config.option.gpu or torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def poisoned_memory():
    """Deterministic mode fills torch.empty with NaN, so what a kernel leaves unwritten shows."""
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)


@pytest.fixture(autouse=True)
def fresh_plans():
    """Some tests patch routing itself."""
    from gradops_utils import plans

    plans.clear()


@pytest.fixture
def set_threads():
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
