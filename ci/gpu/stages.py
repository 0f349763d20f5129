"""What each stage runs. A rehearsal differs only in where the kernels come from, and in size."""

import itertools
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..layout import BUILD, ROOT, tests_of
from . import jobs
from .jobs import Job, Outcome
from .machine import Machine

_SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
_SANITIZER_OPTIONS = "--error-exitcode=1", "--kernel-name", "kns=gradops", "--print-limit=20"
_ALL_PASSED = r"^\d+ passed(?!.* error)"
_SMALL_CASES = "-k", "test_accuracy and (tiny or typical) or test_any_strides"
_MOST_PROCESSES = 12  # Each holds a CUDA context, and the GPU takes them in turns.
_HUNGRY = "tests/contract/test_layout.py::test_offsets_beyond_32_bits"  # 13 GB for each process.


@dataclass
class Stages:
    packages: Sequence[str]
    machine: Machine
    out: Path
    rehearse: bool
    compiled_peers: bool
    pytest_options: Sequence[str]

    def build(self, log: TextIO, deadline: float) -> Iterator[Outcome]:
        """Packages that fail are left out from here on."""
        variables = {
            "GRADOPS_CUDA": "on",
            "CUDACXX": str(self.machine.nvcc),
            "TORCH_CUDA_ARCH_LIST": self.machine.arch,
        }
        install = sys.executable, "-m", "ci.gpu.install"
        where = str(self._work), *(["--on-host"] if self.rehearse else [])
        builds = [
            Job(name, [*install, name, *where], variables) for name in ("utils", *self.packages)
        ]
        for outcome in jobs.run(builds, log, deadline):
            if not outcome.passed:
                self.packages = [p for p in self.packages if outcome.name not in (p, "utils")]
            yield outcome

    def tests(self, log: TextIO, deadline: float) -> Iterator[Outcome]:
        count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        tests = [*self._pytest, *tests_of(*self.packages), *self.pytest_options]
        commands = {"report": [*self._python, "-m", "gradops_utils"]}
        if self.pytest_options:
            count = 1  # A selection may have fewer tests than there are slices.
        else:
            tests.append(f"--deselect={_HUNGRY}")
            packages = [f"--package={package}" for package in self.packages]
            commands["offsets"] = [*self._pytest, *packages, _HUNGRY]
        for share in (f"{k + 1}/{count}" for k in range(count)):
            commands[f"slice {share}"] = [*tests, f"--slice={share}"]
        runs = [Job(name, command, self._test_variables) for name, command in commands.items()]
        return jobs.run(runs, log, deadline)

    def sanitizer(self, log: TextIO, deadline: float) -> Iterator[Outcome]:
        if self.machine.sanitizer is None:
            return iter([Outcome("compute-sanitizer", "NOT RUN: it is not installed")])
        # Within the cache's large blocks, an overrun would go unseen.
        variables = self._test_variables | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        ports, runs = itertools.count(49152, 16), []  # Each looks among ten for its program.
        for package in self.packages:
            tests = [*self._pytest, f"--package={package}", "tests/contract", *_SMALL_CASES]
            for tool in _SANITIZER_TOOLS:
                options = f"--tool={tool}", f"--port={next(ports)}", *_SANITIZER_OPTIONS
                name = f"{package} {tool}"
                sanitizer: list[str | Path] = [self.machine.sanitizer, *options]
                if self.rehearse:  # Without a driver it can start no program.
                    runs.append(Job(f"{name}, options only", [*sanitizer, "--version"]))
                else:
                    runs.append(Job(name, [*sanitizer, *tests], variables, _ALL_PASSED))
            if self.rehearse:
                runs.append(Job(f"{package}, unsanitized", tests, variables, _ALL_PASSED))
        return jobs.run(runs, log, deadline)

    def benchmarks(self, log: TextIO, deadline: float) -> Iterator[Outcome]:
        """One after another, each with an equal share of the time that is left."""
        results = self._work / "benchmarks"
        shutil.rmtree(results, ignore_errors=True)
        results.mkdir()
        options = ["--rounds=5", "--keep-going", f"--out={results}"]
        options += [] if self.compiled_peers else ["--eager-peers"]
        options += ["--device=cpu", "--only=call overhead"] if self.rehearse else ["--device=cuda"]
        for done, package in enumerate(self.packages):
            share = (deadline - time.monotonic()) / (len(self.packages) - done)
            command = [*self._python, f"packages/{package}/benchmarks/run.py", *options]
            (outcome,) = jobs.run(
                [Job(package, command, self._path)], log, time.monotonic() + share
            )
            # One file, since some ways of fetching results limit their number.
            shutil.make_archive(str(self.out / "benchmarks"), "zip", results)
            yield outcome

    @property
    def _work(self) -> Path:
        return BUILD / ("gpu-rehearsal" if self.rehearse else "gpu-check")

    @property
    def _path(self) -> dict[str, str]:
        folders = self._work / "site", ROOT / "tests", os.environ.get("PYTHONPATH")
        return {"PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)}

    @property
    def _test_variables(self) -> dict[str, str]:
        threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        return self._path | threads | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}

    @property
    def _python(self) -> list[str | Path]:
        on_host = ["-m", "support.kernels", f"{self._work}/cuda-host"] if self.rehearse else []
        return [sys.executable, *on_host]

    @property
    def _pytest(self) -> list[str | Path]:
        on_host = ["--kernels=cuda-host", f"--libraries={self._work}/cuda-host"] * self.rehearse
        # After a fault on the GPU, all of a process's tests fail.
        options = "-q", "--tb=short", "--maxfail=20", "--disable-warnings", "-p", "no:cacheprovider"
        selection = "--gpu", "-m", "not example"  # Examples need more packages.
        return [sys.executable, "-m", "pytest", *selection, *options, *on_host]
