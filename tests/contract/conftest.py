"""Gives a test each op as `op`, or the samples named by its `samples` mark.

It takes those one by one as `call`, or as `calls`, all of a package's at once. `model` is each of
the small networks, and `models_file` each file that lists some.
"""

import runpy
from functools import cache
from itertools import groupby
from pathlib import Path

PACKAGES = Path(__file__).parents[2] / "packages"


@cache
def load(path):
    return runpy.run_path(str(path))


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.option.package
    paths = sorted(PACKAGES.glob("*/tests/samples.py"))
    paths = [path for path in paths if not chosen or path.parents[1].name in chosen]
    if "model" in metafunc.fixturenames:
        metafunc.parametrize("model", [m for path in paths for m in load(path)["MODELS"]], ids=str)
    if "models_file" in metafunc.fixturenames:
        metafunc.parametrize("models_file", paths, ids=lambda path: path.parents[1].name)

    ops = [op for path in paths for op in load(path)["OPS"]]
    for mark in metafunc.definition.iter_markers("ops"):
        ops = list(filter(mark.kwargs["where"], ops))
    if "op" in metafunc.fixturenames:
        metafunc.parametrize("op", [op for op in ops if "tiny" in op.samples], ids=str)
    samples = metafunc.definition.get_closest_marker("samples")
    calls = [call for op in ops for call in op.calls(*samples.args)] if samples else []
    if "call" in metafunc.fixturenames:
        metafunc.parametrize("call", calls, ids=str)
    if "calls" in metafunc.fixturenames:
        groups = {name: list(group) for name, group in groupby(calls, lambda c: c.op.package)}
        metafunc.parametrize("calls", list(groups.values()), ids=list(groups))


def pytest_collection_modifyitems(config, items):
    """A test that none of the chosen ops is held to has not been skipped."""
    idle = [item for item in items if item.get_closest_marker("skip") and "NOTSET" in item.name]
    config.hook.pytest_deselected(items=idle)
    items[:] = [item for item in items if item not in idle]
