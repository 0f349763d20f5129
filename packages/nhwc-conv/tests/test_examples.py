"""The demo, the benchmark and the manual's code run, and do what they say."""

import json
from pathlib import Path

import pytest

from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_gets_torchs_losses():
    rows = run_script(PACKAGE / "examples/demo.py", "--batch=2", "--rounds=1").splitlines()[1:]
    losses = [float(row.split()[-3]) for row in rows]
    assert len(losses) == 4
    assert losses[1::2] == pytest.approx(losses[::2], abs=2e-6)
    assert min(losses) > 1e-4


def test_the_benchmark_checks_and_times_its_peers(tmp_path):
    options = "--only=1x1 to 1024, scale", "--rounds=1", "--device=cpu", "--eager-peers"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "nhwc-conv.json").read_text())["groups"]
    assert [list(row["peer_ms"]) for row in group["rows"]] == [["torch", "folded"]]


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    assert names["y"].shape == (2, 28, 28, 81)
    assert names["fused"].fusion_report.fused == {"0": "conv -> norm -> relu"}
