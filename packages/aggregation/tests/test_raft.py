"""The RAFT example, in the environment that has torchvision."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from support.scripts import run_script

pytestmark = pytest.mark.once

EXAMPLE = Path(__file__).parents[1] / "examples/raft.py"


@pytest.fixture(autouse=True)
def torchvision():
    return pytest.importorskip("torchvision")


def test_torchvisions_raft_gives_the_same_flow_and_gradients(monkeypatch):
    example = runpy.run_path(str(EXAMPLE))
    raft = example["raft"]
    model, frames = raft.raft_large().double(), torch.rand(2, 1, 3, 128, 128).double()
    float_grid = raft.make_coords_grid
    monkeypatch.setattr(raft, "make_coords_grid", lambda *args: float_grid(*args).double())
    ours, theirs = (
        example["model_step"](model, frames, 2, upsample)
        for upsample in (example["upsample_flow"], raft.upsample_flow)
    )
    torch.testing.assert_close(ours, theirs)


def test_the_torchvision_example_reports_its_comparison():
    printed = run_script(EXAMPLE, "--size", "128", "128", "--updates=1")
    differences = [float(text) for text in re.findall(r"difference (\S+)", printed)]
    assert len(differences) == printed.count("peak memory") == 4
    assert max(differences) < 1e-5
