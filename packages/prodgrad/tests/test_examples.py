"""The demo, the benchmark and the manual's code run, and do what they say."""

import json
import math
from pathlib import Path

import pytest

from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_differentiates_through_opaque_samples():
    printed = run_script(PACKAGE / "examples/demo.py", "--rays=64")
    rows = (line.rsplit(maxsplit=4) for line in printed.splitlines()[3:])
    gradient_error = {name: float(error) for name, _, error, _, _ in rows}
    assert gradient_error["prodgrad"] < 1e-6
    assert math.isnan(gradient_error["exp(cumsum(log))"])


def test_the_benchmark_checks_and_times_its_peers(tmp_path):
    options = "--only=segment_prod (262144,)", "--eager-peers", "--rounds=1", "--device=cpu"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "prodgrad.json").read_text())["groups"]
    (row,) = group["rows"]
    assert set(row["peer_ms"]) == {"padded", "segment_reduce"}


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    assert names["x"].grad.tolist() == pytest.approx([0, 0, 1, 0, 0])
