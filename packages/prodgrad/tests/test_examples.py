"""The demo, the benchmark and the manual's code run, and do what they say."""

import json
from pathlib import Path

import pytest
import torch
from harness.runner import draw_inputs, stepper

from support.scripts import run_code_blocks, run_script

pytestmark = [pytest.mark.once, pytest.mark.example]

PACKAGE = Path(__file__).parents[1]


def test_the_demo_fits_opaque_surfaces(tmp_path):
    printed = run_script(PACKAGE / "examples/demo.py", "--steps=32", f"--out={tmp_path}/a.png")
    rows = {name: [*map(float, row)] for name, *row in map(str.split, printed.splitlines()[2:5])}
    steps, psnr, opaque, _ = rows["prodgrad"]
    assert steps == 32
    assert opaque > 0
    assert psnr > 20
    assert psnr == pytest.approx(rows["torch.cumprod"][1], abs=0.2)
    assert rows["exp(cumsum(log))"][0] < 32
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_min_gru_learns_as_the_loop_does():
    printed = run_script(PACKAGE / "examples/min_gru.py", "--steps=3")
    _, ours, loop = zip(
        *(map(float, row.split()) for row in printed.splitlines()[2:-1]), strict=True
    )
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(loop, abs=0.002)


def test_the_benchmark_checks_and_times_its_peers(tmp_path):
    options = "--only=segment_prod (262144,)", "--eager-peers", "--rounds=1", "--device=cpu"
    run_script(PACKAGE / "benchmarks/run.py", *options, f"--out={tmp_path}")
    (group,) = json.loads((tmp_path / "prodgrad.json").read_text())["groups"]
    (row,) = group["rows"]
    assert set(row["peer_ms"]) == {"padded", "segment_reduce"}


def test_the_peers_of_scans_and_compositing_agree(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE / "benchmarks")
    import compositing
    import scans

    cases = [scans.scan_case((2, 11, 3), 1), scans.segment_scan_case((30, 2), 5)]
    cases += [scans.scan_case((3, 11), 1, True, gate) for gate in (None, 0.9)]
    for kind in compositing.dense_case, compositing.ragged_case:
        cases += [kind(4, 9, has_densities) for has_densities in (False, True)]
    for case in cases:
        inputs = draw_inputs(case, torch.device("cpu"))
        step = stepper(case, inputs, torch.randn_like(case.ours(*inputs)))
        for peer in case.peers.values():
            torch.testing.assert_close(step(peer), step(case.ours))


def test_the_code_in_the_manual_runs():
    names = run_code_blocks(PACKAGE / "README.md")
    for name in "xy":
        assert names[name].grad.tolist() == pytest.approx([0, 0, 1, 0, 0])
    assert names["h"].tolist() == [4, 3, 7, 16]
    assert names["colour"].flatten().tolist() == pytest.approx([3, 1])
    assert names["opacity"].tolist() == [1, 0.75]
