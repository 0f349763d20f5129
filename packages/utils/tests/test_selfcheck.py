"""`python -m gradops_utils` finds what is wrong, and says so in its exit status."""

import sys
from importlib import metadata

import pytest
import torch

from gradops_utils import __main__ as report
from gradops_utils.selfcheck import Check

pytestmark = pytest.mark.once

BUILD = {
    "cpu_isa": "avx2",
    "cuda_version": "12.8",
    "cuda_archs": ["sm_75", "sm_80"],
    "cuda_loaded": False,
    "cuda_problem": "it was built with CUDA 12.8, and torch with CUDA 13.0",
}
PACKAGE = """
import torch
from gradops_utils.selfcheck import Check
build_info = lambda: {build}
CHECKS = [Check("twice", lambda x: {ours}, lambda x: 2 * x, [(8,)])]
"""


@pytest.mark.parametrize(
    ("ours", "faults"),
    [
        (lambda x: x + x, []),
        (lambda x: 2 * x + 0.5, ["the output"] * 4),
        (lambda x: x + x.detach(), ["gradient 1"] * 4),
        (lambda x: x * torch.nan, ["the output", "gradient 1"] * 4),
        (lambda x: (x.half() * 2).to(x), ["in torch.float32"] * 2 + ["in torch.float64"] * 2),
    ],
    ids=["right", "value", "gradient", "nan", "imprecise"],
)
def test_mismatches(ours, faults):
    found = list(Check("twice", ours, lambda x: 2 * x, [(8,)]).mismatches(torch.device("cpu")))
    assert len(found) == len(faults)
    assert all(fault in message for fault, message in zip(faults, found, strict=True))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the report with only one package installed, of this source."""

    def run(source):
        (tmp_path / "twice.py").write_text(source)
        info = tmp_path / "twice-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: twice\nVersion: 1.2\nRequires-Dist: gradops-utils\n")
        (info / "entry_points.txt").write_text("[gradops.checks]\ntwice = twice:CHECKS\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(metadata, "distributions", lambda: [metadata.Distribution.at(info)])
        monkeypatch.setattr(sys, "argv", ["gradops_utils"])
        return report.main(), capsys.readouterr().out

    yield run
    sys.modules.pop("twice", None)


def test_the_report_describes_a_package_and_the_remedy(run, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    status, text = run(PACKAGE.format(build=BUILD, ours="x + x"))
    assert status == 0
    for fact in "twice 1.2", "avx2", "sm_75 sm_80", BUILD["cuda_problem"], "+cu13", "checks pass":
        assert fact in text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PACKAGE.format(build=BUILD, ours="3 * x"), "the output has a relative error of 0.5"),
        (PACKAGE.format(build=BUILD, ours="x[9]"), "FAILED: twice: IndexError"),
        ("raise ImportError('undefined symbol')", "ImportError: undefined symbol"),
    ],
    ids=["mismatch", "error", "import"],
)
def test_any_fault_fails_the_report(source, message, run):
    status, text = run(source)
    assert status == 1
    assert message in text
    assert text.endswith("FAILED: twice\n")


def test_a_gpu_without_code_fails_with_the_remedy(run, monkeypatch):
    monkeypatch.setattr(report, "_devices", lambda: [torch.device("cuda", 0)])
    monkeypatch.setattr(report, "_describe", str)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    loaded = BUILD | {"cuda_loaded": True, "cuda_problem": None}
    status, text = run(PACKAGE.format(build=loaded, ours="x + x"))
    assert status == 1
    assert "TORCH_CUDA_ARCH_LIST=9.0" in text
