"""Builds the packages for this machine's GPU, and tests, sanitizes and times them on it."""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from .. import tools
from ..layout import OP_PACKAGES
from .jobs import Outcome
from .machine import survey
from .stages import Stages

STAGES = "build", "tests", "sanitizer", "benchmarks"


def main() -> int:
    began, parser = time.monotonic(), _parser()
    args = parser.parse_args()
    # As if its environment were active, where pip puts cmake and ninja.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        machine = survey(args.stages, args.rehearse)
    except (OSError, tools.Unavailable) as reason:
        parser.exit(2, f"Cannot run: {reason}\n")

    packages, summary = list(dict.fromkeys(args.packages)), args.out / "summary.md"
    stages = Stages(packages, machine, args.out, args.rehearse, args.compiled_peers, args.pytest)
    _say(summary, f"\n## {machine.description}\n\n| stage | job | result | seconds | last line |")
    _say(summary, "|---|---|---|---|---|")
    passed = True
    # Any stage builds first, within its own time. That takes seconds if nothing has changed.
    for stage in (name for name in STAGES if name == "build" or name in args.stages):
        with (args.out / f"{stage}.log").open("a", encoding="utf-8") as log:
            deadline = began + 60 * args.minutes
            nothing = [Outcome("all", "NOT RUN: no package was built")]
            outcomes = getattr(stages, stage)(log, deadline) if stages.packages else nothing
            passed &= _record(summary, stage, outcomes)
        if stage in args.stages:
            began = time.monotonic()
    _say(summary, f"\n{'All passed' if passed else 'NOT ALL PASSED'}. The logs are in {args.out}.")
    return 0 if passed else 1


def _record(summary: Path, stage: str, outcomes: Iterable[Outcome]) -> bool:
    passed = True
    for outcome in outcomes:
        last_line = outcome.last_line[:200].replace("`", "'").replace("|", "/")
        cells = stage, outcome.name, outcome.verdict, f"{outcome.seconds:.0f}", f"` {last_line} `"
        _say(summary, f"| {' | '.join(cells)} |")
        passed &= outcome.passed
    return passed


def _say(summary: Path, text: str) -> None:
    print(text, flush=True)
    with summary.open("a", encoding="utf-8") as file:
        print(text, file=file)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ci/gpu-check", description=__doc__)
    add = parser.add_argument
    add("out", type=lambda text: Path(text).resolve(), help="the folder for the results")
    add("--packages", nargs="+", choices=OP_PACKAGES, default=OP_PACKAGES)
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--minutes", type=float, default=7.8, help="the limit of each stage (default: %(default)s)")
    add("--compiled-peers", action="store_true", help="also time torch.compile: for one package")
    add("--pytest", type=shlex.split, default=[], help="more arguments, as in --pytest='-k graph'")
    add("--rehearse", action="store_true", help="use the host-run kernels, and no GPU")
    return parser
