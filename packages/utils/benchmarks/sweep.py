"""Looks for cliffs: times seeded, realistic cases of each drop-in against stock, under "auto"."""

import json
import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from cliffs import cases
from cliffs.cases import Case, Step
from harness import command, report
from harness.measure import time_once

import convgrad

DRAWS: dict[str, Callable[[Random], Case]] = {
    "convgrad": cases.draw_converted,
    "causal": cases.draw_causal,
    "fuse": cases.draw_fused,
    "cudnn-rnn": cases.draw_recurrent,
    "prodgrad": cases.draw_product,
}
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
AVX2 |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}

# A cliff is a case that takes longer than this, and is slower than that.
LEAST_MS, LEAST_SPEEDUP = 0.2, 0.9


class Result(NamedTuple):
    name: str
    ms: float
    stock_ms: float

    @property
    def speedup(self) -> float:
        return self.stock_ms / self.ms


def run(case: Case, rounds: int) -> Result:
    """Where its tensors land moves a case by a tenth, so one near the bar is built three times."""
    results = [_time(case, rounds)]
    if results[0].ms > LEAST_MS and results[0].speedup < LEAST_SPEEDUP + 0.05:
        results += [_time(case, rounds) for _ in range(2)]
    return sorted(results, key=lambda each: each.speedup)[len(results) // 2]


def _time(case: Case, rounds: int) -> Result:
    torch.manual_seed(0)
    steps = case.build()
    _check(case.name, *(step() for step in steps))
    times: tuple[list[float], list[float]] = [], []
    for done in range(1, rounds + 1):
        for step, samples in zip(steps, times, strict=True):
            samples += _turn(step)
        result = Result(case.name, *(statistics.median(each) / case.copies for each in times))
        # The further a case is above the bar, the fewer rounds it takes to tell.
        if result.speedup > LEAST_SPEEDUP + 0.6 / done:
            break
    return result


def _turn(step: Step) -> list[float]:
    """A brief step is timed several times, so that it finds the caches as it left them."""
    samples: list[float] = []
    while sum(samples) < 5:
        samples.append(time_once(step, torch.device("cpu")))
    return samples


def _check(name: str, ours: torch.Tensor, stock: torch.Tensor) -> None:
    """Loosely, since torch may round each partial result to 16 bits. The tests hold the bound."""
    error, size = torch.dist(ours.double(), stock.double()), stock.double().norm()
    if ours.itemsize > 2 and not error <= 1e-3 * size + 1e-30:
        raise AssertionError(f"{name}: the result has a relative error of {error / size:.2g}")


def summary(kind: str, results: Sequence[Result], shown: int) -> dict[str, Any]:
    long = sorted((each for each in results if each.ms > LEAST_MS), key=lambda each: each.speedup)
    cliffs = sum(each.speedup < LEAST_SPEEDUP for each in long)
    return {
        "name": kind,
        "cases": len(results),
        "speedup": statistics.geometric_mean(each.speedup for each in results),
        "long": len(long),
        "cliffs": cliffs,
        "worst": [each._asdict() for each in long[: max(shown, cliffs)]],
    }


def as_text(entry: Mapping[str, Any]) -> str:
    rows = [
        [each.name, f"{each.ms:.2f}", f"{each.stock_ms:.2f}", report.ratio(each.speedup)]
        for each in (Result(**each) for each in entry["worst"])
    ]
    return (
        f"{entry['name']}: {entry['cases']} cases, {report.ratio(entry['speedup'])} as a geometric "
        f"mean. Of the {entry['long']} that take over {LEAST_MS} ms, {entry['cliffs']} are below "
        f"{LEAST_SPEEDUP}x.\n\n"
        + report.grid(["the worst cases", "ours, ms", "stock, ms", "speed-up"], rows)
    )


def main() -> None:
    parser = command.make_parser(__doc__, rounds=9)
    add = parser.add_argument
    add("--cases", type=int, default=300, help="how many to draw for each drop-in")
    add("--seed", type=int, default=0)
    add("--match", default="", metavar="TEXT", help="only the drawn cases whose names contain TEXT")
    add("--worst", type=int, default=5, help="how many to print, if fewer are cliffs")
    add("--avx2", action="store_true", help="keep torch, its libraries and gradops to AVX2")
    parser.set_defaults(device="cpu")
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("the sweep is for the CPU")
    if options.avx2 and not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    build = convgrad.build_info()
    args = command.start(parser, "The sweep", build, list(DRAWS))

    print(args.title)
    entries, everything = [], []
    for kind in (each for each in DRAWS if args.only in each):
        rng = Random(f"{kind} {args.seed}")
        drawn = [DRAWS[kind](rng) for _ in range(args.cases)]
        drawn += cases.known_fused() if kind == "fuse" else []
        if results := [run(case, args.rounds) for case in drawn if args.match in case.name]:
            entries.append(summary(kind, results, args.worst) | {"seed": args.seed})
            everything += results
            print(f"\n{as_text(entries[-1])}", flush=True)
    if not entries:
        sys.exit(f"No drawn case matches {args.match!r}")
    setup, whole = command.setup(args.device, build), [] if args.match else entries
    text = json.dumps({"setup": setup, "entries": whole, "cases": everything}, indent=2)
    (args.out / f"sweep-{build['cpu_isa']}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
