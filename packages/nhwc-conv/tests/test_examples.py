"""The demo, the benchmark and the manual's code run, and do what they say."""

import copy
import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from nhwc_conv import fuse
from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_starts_at_torchs_loss_in_less_memory():
    lines = run_script(PACKAGE / "examples/demo.py", "--batch=8", "--steps=2").splitlines()[1:]
    rows = {line[:22].strip(): [float(each) for each in line[22:].split()] for line in lines}
    torchs, fused = rows["loss at step 1"]
    assert fused == pytest.approx(torchs, rel=1e-4)
    assert rows["peak memory, MB"][1] < rows["peak memory, MB"][0]


def test_the_demos_network_follows_torch_in_float64():
    """In float32 the two soon part: on the digits, torch's own gradient is 3% off."""
    stock, losses = runpy.run_path(str(PACKAGE / "examples/demo.py"))["mobilenet"]().double(), []
    x, labels = torch.randn(4, 3, 32, 32, dtype=torch.float64).relu(), torch.arange(4)
    for model in fuse(copy.deepcopy(stock)), stock:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
        losses.append(loss)
    torch.testing.assert_close(*losses)


def test_the_benchmark_checks_and_times_its_peers(tmp_path):
    options = "--only=1x1 to 1024, scale", "--rounds=1", "--device=cpu", "--eager-peers"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "nhwc-conv.json").read_text())["groups"]
    assert [list(row["peer_ms"]) for row in group["rows"]] == [["torch", "folded"]]


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    assert names["y"].shape == (2, 28, 28, 81)
    assert names["fused"].fusion_report.fused == {"0": "conv -> norm -> relu"}


def test_the_first_screen_fuses_its_model():
    model = run_code_blocks(PACKAGE.parents[1] / "README.md")["model"]
    model(torch.randn(2, 3, 16, 16))
    assert model.fusion_report.fused == {"0": "conv -> norm -> relu6"}
