"""The command line of every package's benchmark."""

import argparse
import os
import platform
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from ..extension import BuildInfo
from . import report
from .case import Group, Table
from .measure import peak_flops
from .runner import run_case

# Fresh pages can cost ten times the copy that fills them, and unpinned threads stall for whole
# scheduler ticks. These keep freed memory in the process, and pin the threads.
QUIET_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "16000000000",
    "OMP_PROC_BIND": "true",
}


def main(package: str, build: BuildInfo, groups: Sequence[Group]) -> None:
    parser = _parser(package)
    args = parser.parse_args()
    chosen = [(g, c) for g in groups for c in g.cases if args.only in f"{g.name}: {c.name}"]
    device = torch.device(args.device)
    if not chosen:
        parser.error(f"no case matches {args.only!r}; the groups are {[g.name for g in groups]}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    if device.type == "cuda" and not (build["cuda_loaded"] and torch.cuda.is_available()):
        parser.error(f"cannot time {package} on CUDA: {build['cuda_problem'] or 'there is no GPU'}")
    if find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install matplotlib")
    if not args.as_users_run and not QUIET_ENVIRONMENT.items() <= os.environ.items():
        # The allocator and OpenMP read their settings only at start-up.
        os.execve(sys.executable, sys.orig_argv, os.environ | QUIET_ENVIRONMENT)

    for group in groups:
        if group.needs and find_spec(group.needs) is None:
            print(f"Left out {group.name}: its peer needs {group.needs}", file=sys.stderr)
            chosen = [(g, case) for g, case in chosen if g is not group]

    args.out.mkdir(parents=True, exist_ok=True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    flops_per_ms = peak_flops(device)
    title = f"{package} on {_describe(device, build)}, torch {torch.__version__}"
    setup = {
        "title": title,
        "build": build,
        "peak_gflops": flops_per_ms / 1e6,
        "environment": {name: os.environ.get(name) for name in QUIET_ENVIRONMENT},
    }
    heading = f"{title}, peak {flops_per_ms / 1e6:.0f} GFLOP/s"

    tables: list[Table] = []
    failures = 0
    began = time.monotonic()
    for number, (group, case) in enumerate(chosen, 1):
        progress = partial(_progress, began, f"[{number}/{len(chosen)}] {group.name}: {case.name}")
        try:
            row = run_case(
                case,
                device,
                rounds=args.rounds,
                compiled=not args.eager_peers,
                flops_per_ms=flops_per_ms,
                progress=progress,
            )
        except Exception:
            if not args.keep_going:
                raise
            progress(f"FAILED\n{traceback.format_exc()}")
            failures += 1
            continue
        progress(f"{row.ms:.2f} ms, {row.speedup:.1f}x")
        if not tables or tables[-1].name != group.name:
            tables.append(Table(group.name, None, []))
        tables[-1].rows.append(row)
        # A target speaks of a whole group against all its peers.
        if len(tables[-1].rows) == len(group.cases) and not args.eager_peers:
            tables[-1] = replace(tables[-1], target=group.target)
        report.write_json(tables, setup, args.out / f"{package}.json")
        text = f"{heading}\n\n{report.markdown(tables)}"
        (args.out / f"{package}.md").write_text(text, encoding="utf-8")

    if tables:
        report.write_plot(tables, title, args.out / f"{package}.png")
        print(f"{text}\nWritten to {args.out / package}.md, .json and .png")
    if failures or not tables:
        sys.exit(f"{failures} of {len(chosen)} cases failed" if failures else "No case could run")


def _parser(package: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=f"Times {package} against stock torch.")
    add = parser.add_argument
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=["cpu", "cuda"], default=default_device)
    add("--only", default="", metavar="TEXT", help="the cases whose 'group: name' contains TEXT")
    add("--rounds", type=int, default=15, help="turns that each contender takes")
    add("--eager-peers", action="store_true", help="skip the compiled peers, and so the verdicts")
    add("--keep-going", action="store_true", help="report a failing case, and time the others")
    add("--as-users-run", action="store_true", help="leave the allocator and threads as they are")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results")
    return parser


def _progress(began: float, case: str, stage: str) -> None:
    print(f"{time.monotonic() - began:5.0f} s {case}: {stage}", file=sys.stderr, flush=True)


def _describe(device: torch.device, build: BuildInfo) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name} ({build['cpu_isa']}, {torch.get_num_threads()} threads)"
