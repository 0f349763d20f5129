"""What the command lines of the benchmarks share."""

import argparse
import os
import platform
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from gradops_utils.extension import BuildInfo

# Fresh pages can cost ten times the copy that fills them, and unpinned threads stall for whole
# scheduler ticks. These keep freed memory in the process, and pin the threads. They are not for a
# GPU, where they would pin autograd's thread and the compiler's to Python's core.
QUIET_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "16000000000",
    "OMP_PROC_BIND": "true",
}

_BEGAN = time.monotonic()


def make_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=["cpu", "cuda"], default=default_device)
    add("--only", default="", metavar="TEXT", help="the rows whose names contain TEXT")
    add("--rounds", type=int, default=rounds, help="turns that each contender takes")
    add("--as-users-run", action="store_true", help="leave the allocator and threads as they are")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results")
    return parser


def start(
    parser: argparse.ArgumentParser, package: str, build: BuildInfo, names: Sequence[str]
) -> argparse.Namespace:
    """Checks the options, and may start the process again. `title` is added to them."""
    args = parser.parse_args()
    args.device = torch.device(args.device)
    if not any(args.only in name for name in names):
        kinds = list(dict.fromkeys(name.partition(":")[0] for name in names))
        parser.error(f"no row matches {args.only!r}; there are {kinds}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    if find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install matplotlib")
    if args.device.type == "cuda" and not (build["cuda_loaded"] and torch.cuda.is_available()):
        parser.error(f"cannot time {package} on CUDA: {build['cuda_problem'] or 'there is no GPU'}")
    if args.device.type == "cpu" and not args.as_users_run:
        be_quiet()

    args.out.mkdir(parents=True, exist_ok=True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    isa = f", {build['cpu_isa']}" * (args.device.type == "cpu")
    args.title = f"{package} on {_processor(args.device)}{isa}, torch {torch.__version__}"
    return args


def be_quiet() -> None:
    """Starts the process again if need be: the allocator and OpenMP read these only at start-up."""
    if not QUIET_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | QUIET_ENVIRONMENT)


def setup(device: torch.device, build: BuildInfo) -> dict[str, object]:
    """What a reader of the results must know."""
    return {
        "processor": _processor(device),
        "isa": build["cpu_isa"],
        "torch": torch.__version__,
        "build": build,
        "environment": {name: os.environ.get(name) for name in QUIET_ENVIRONMENT},
    }


def progress(row: str, stage: str) -> None:
    print(f"{time.monotonic() - _BEGAN:5.0f} s {row}: {stage}", file=sys.stderr, flush=True)


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in lines)}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # A virtual machine gives several generations one name.
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{torch.get_num_threads()} threads of {name}"
