"""The demo, the benchmark and the manual's code run, and do what they say."""

import json
from pathlib import Path

import pytest

from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_learns_the_same_with_and_without_convgrad():
    rows = run_script(PACKAGE / "examples/demo.py", "--epochs=1").splitlines()[1:]
    accuracies = [float(row.split()[3].rstrip("%")) for row in rows]
    assert len(accuracies) == 4
    assert min(accuracies) > 30
    assert max(accuracies) - min(accuracies) < 1


def test_the_benchmark_checks_and_times_its_peer(tmp_path):
    options = "--only=3x3 to 64, float16", "--rounds=1", "--device=cpu"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "convgrad.json").read_text())["groups"]
    assert [row["best_peer"] for row in group["rows"]] == ["torch"]


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    assert names["norms"].shape == (8,)
