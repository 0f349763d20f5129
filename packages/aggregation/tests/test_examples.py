"""The examples, the benchmark and the manual's code run, and do what they say."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from aggregation import modules, reference
from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_learns_to_denoise(tmp_path):
    picture = tmp_path / "a folder" / "denoised.png"
    printed = run_script(PACKAGE / "examples/demo.py", "--steps=120", f"--out={picture}")
    scores = re.search(r"noisy (\S+) dB, before training (\S+) dB, after (\S+) dB", printed)
    noisy, untrained, trained = map(float, scores.groups())
    assert trained > max(noisy, untrained) + 2
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["PairwiseWeights", "PatchwiseWeights"])
def test_san_blocks_match_the_reference(kind, monkeypatch):
    san = runpy.run_path(str(PACKAGE / "examples/san.py"))
    block, x = san["Block"](san[kind], 64, 5).double(), torch.randn(2, 64, 6, 7).double()

    def step():
        output = block(x)
        return output, torch.autograd.grad(output.square().sum(), list(block.parameters()))

    actual = step()
    for name in "aggregation", "subtraction", "subtraction2":
        monkeypatch.setattr(modules, name, getattr(reference, name))
    torch.testing.assert_close(actual, step())


def test_san_blocks_train():
    losses = re.findall(r"loss (\S+) -> (\S+)", run_script(PACKAGE / "examples/san.py"))
    assert [float(after) < float(before) for before, after in losses] == [True, True]


def test_the_benchmark_writes_a_table_json_and_a_plot(tmp_path):
    options = "--only=(8, 128, 7, 7)", "--eager-peers", "--rounds=1", "--device=cpu"
    printed = run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "aggregation.json").read_text())["groups"]
    (row,) = group["rows"]
    assert set(row["peer_ms"]) == {"unfold", "shift"}
    assert row["essential_bytes"] == 2 * 4 * (8 * 128 * 7 * 7) * (2 + 25)
    assert row["name"] in printed
    assert (tmp_path / "aggregation.md").read_text() in printed
    assert (tmp_path / "aggregation.png").read_bytes().startswith(b"\x89PNG")


def test_the_code_in_the_manual_runs():
    assert run_code_blocks(PACKAGE / "README.md")["value"].grad is not None
