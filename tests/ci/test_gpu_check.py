"""The parts of ci/gpu-check that a rehearsal does not reach: failures, and running out of time."""

import io
import os
import subprocess
import sys
import time

import pytest

from ci.gpu import jobs
from ci.gpu.machine import Machine
from ci.gpu.stages import Stages
from ci.layout import ROOT


def run(seconds, **programs):
    log = io.StringIO()
    listed = [jobs.Job(name, [sys.executable, "-c", code]) for name, code in programs.items()]
    outcomes = jobs.run(listed, log, time.monotonic() + seconds)
    return {outcome.name: outcome for outcome in outcomes}, log.getvalue()


def test_each_job_has_its_own_verdict():
    outcomes, log = run(600, good="print('fine')", bad="raise SystemExit('broken')")
    assert (outcomes["good"].verdict, outcomes["good"].last_line) == ("passed", "fine")
    assert (outcomes["bad"].verdict, outcomes["bad"].last_line) == ("FAILED", "broken")
    assert sorted(log.splitlines()) == ["[bad] broken", "[good] fine"]


def test_a_job_that_hangs_is_stopped_with_its_children_and_keeps_its_log(monkeypatch):
    monkeypatch.setattr(jobs, "GRACE_SECONDS", 0.5)
    deaf = "import os, signal; signal.signal(signal.SIGINT, signal.SIG_IGN); print('begun')"
    outcomes, log = run(3, hung=f"{deaf}; os.fork(); signal.pause()")
    assert outcomes["hung"].verdict == "OUT OF TIME"
    assert log == "[hung] begun\n"


def test_a_job_without_time_has_not_passed():
    outcomes, log = run(0, late="print('ran')")
    assert (outcomes["late"].passed, log) == (False, "")


def test_a_missing_sanitizer_has_not_passed(tmp_path):
    machine = Machine("", "9.0", tmp_path / "nvcc", sanitizer=None)
    stages = Stages(["prodgrad"], machine, tmp_path, False, False, [])
    assert [outcome.passed for outcome in stages.sanitizer(io.StringIO(), 0)] == [False]


@pytest.mark.parametrize(
    ("printed", "passed"),
    [
        ("========= Error: process did not terminate successfully", False),
        ("1 failed, 70 passed in 9.00s", False),
        ("70 passed, 1 error in 9.00s", False),
        ("71 passed, 9 deselected in 9.00s", True),
    ],
)
def test_a_sanitizer_that_exits_with_0_must_have_seen_the_tests_pass(printed, passed, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(f"#!/bin/sh\necho '{printed}'\n")
    sanitizer.chmod(0o755)
    machine = Machine("", "9.0", tmp_path / "nvcc", sanitizer)
    stages = Stages(["prodgrad"], machine, tmp_path, False, False, [])
    outcomes = stages.sanitizer(io.StringIO(), time.monotonic() + 600)
    assert [outcome.passed for outcome in outcomes] == [passed] * 3


def test_without_a_gpu_it_refuses_at_once(tmp_path):
    command = sys.executable, ROOT / "ci/gpu-check", tmp_path
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert result.returncode == 2
    assert "sees no GPU" in result.stderr
    assert not list(tmp_path.iterdir())
