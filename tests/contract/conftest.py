"""Gives a test each op as `op`, or the samples named by its `samples` mark as `call`."""

import runpy
from functools import cache
from pathlib import Path

PACKAGES = Path(__file__).parents[2] / "packages"


@cache
def ops_of(path):
    return runpy.run_path(str(path))["OPS"]


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.option.package
    paths = sorted(PACKAGES.glob("*/tests/samples.py"))
    ops = [op for p in paths if not chosen or p.parents[1].name in chosen for op in ops_of(p)]
    for mark in metafunc.definition.iter_markers("ops"):
        ops = list(filter(mark.kwargs["where"], ops))
    if "op" in metafunc.fixturenames:
        metafunc.parametrize("op", [op for op in ops if "tiny" in op.samples], ids=str)
    if "call" in metafunc.fixturenames:
        prefixes = metafunc.definition.get_closest_marker("samples").args
        metafunc.parametrize("call", [call for op in ops for call in op.calls(*prefixes)], ids=str)


def pytest_collection_modifyitems(config, items):
    """A test that none of the chosen ops is held to has not been skipped."""
    idle = [item for item in items if item.get_closest_marker("skip") and "NOTSET" in item.name]
    config.hook.pytest_deselected(items=idle)
    items[:] = [item for item in items if item not in idle]
