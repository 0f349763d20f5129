"""The demo, the benchmark and the manual's code run, and do what they say."""

import json
from pathlib import Path

import pytest

from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_follows_torchs_losses_down():
    rows = run_script(PACKAGE / "examples/demo.py", "--steps=6").splitlines()[1:-1]
    theirs, ours = ([float(row.split()[column]) for row in rows] for column in (1, 2))
    assert ours == pytest.approx(theirs, abs=2e-3)
    assert ours[-1] < ours[0] - 1


def test_the_benchmark_checks_and_times_its_peer(tmp_path):
    options = "--only=call overhead", "--rounds=1", "--device=cpu"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "cudnn-rnn.json").read_text())["groups"]
    assert [list(row["peer_ms"]) for row in group["rows"]] == [["torch"]]


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    assert not names["output"][20:, 1].any()
    assert names["grads"]["weight_hh_l0"].shape == (4, 512, 128)
