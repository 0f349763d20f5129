"""The demo, the benchmark and the manual's code run, and do what they say."""

import json
from pathlib import Path

import pytest

from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_gets_torchs_losses_in_less_memory():
    lines = run_script(PACKAGE / "examples/demo.py", "--batch=8", "--steps=2").splitlines()[1:]
    rows = {line[:22].strip(): [float(each) for each in line[22:].split()] for line in lines}
    for torchs, fused in rows["loss at step 1"], rows["loss at step 2"]:
        assert fused == pytest.approx(torchs, rel=1e-3)
    assert rows["peak memory, MB"][1] < rows["peak memory, MB"][0]


def test_the_benchmark_checks_and_times_its_peers(tmp_path):
    options = "--only=1x1 to 1024, scale", "--rounds=1", "--device=cpu", "--eager-peers"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "nhwc-conv.json").read_text())["groups"]
    assert [list(row["peer_ms"]) for row in group["rows"]] == [["torch", "folded"]]


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    assert names["y"].shape == (2, 28, 28, 81)
    assert names["fused"].fusion_report.fused == {"0": "conv -> norm -> relu"}
