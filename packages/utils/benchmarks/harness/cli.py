"""The command line of every package's benchmark of single ops."""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from gradops_utils.extension import BuildInfo

from . import command, report
from .case import Case, Group, Table
from .measure import peak_flops
from .runner import run_case


def main(package: str, build: BuildInfo, groups: Sequence[Group]) -> None:
    parser = command.make_parser(f"Times {package}. Rows are named 'group: case'.", rounds=15)
    add = parser.add_argument
    add("--eager-peers", action="store_true", help="skip the compiled peers, and so the verdicts")
    add("--bfloat16", action="store_true", help="run the float32 rows so, without verdicts")
    add("--keep-going", action="store_true", help="report a failing case, and time the others")
    rows = [(f"{g.name}: {case.name}", g, case) for g in groups for case in g.cases]
    args = command.start(parser, package, build, [name for name, *_ in rows])
    from .plots import plot_times

    chosen = [(group, case) for name, group, case in rows if args.only in name]
    if args.bfloat16:
        chosen = [(g, _in_bfloat16(case)) for g, case in chosen if case.dtype == torch.float32]
    for group in groups:
        if group.needs and find_spec(group.needs) is None:
            print(f"Left out {group.name}: its peer needs {group.needs}", file=sys.stderr)
            chosen = [(g, case) for g, case in chosen if g is not group]

    flops_per_ms, title = peak_flops(args.device), args.title
    setup = command.setup(args.device, build) | {"peak_gflops": flops_per_ms / 1e6}
    heading = f"{title}, peak {flops_per_ms / 1e6:.0f} GFLOP/s"

    tables: list[Table] = []
    failures = 0
    for number, (group, case) in enumerate(chosen, 1):
        progress = partial(command.progress, f"[{number}/{len(chosen)}] {group.name}: {case.name}")
        try:
            row = run_case(
                case,
                args.device,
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
        # A target speaks of a whole group, as it stands, against all its peers.
        if len(tables[-1].rows) == len(group.cases) and not (args.eager_peers or args.bfloat16):
            is_contest = all(each.peers_agree for each in group.cases)
            tables[-1] = replace(tables[-1], target=group.target, is_whole=is_contest)
        report.write_json(tables, setup, args.out / f"{package}.json")
        text = f"{heading}\n\n{report.markdown(tables)}"
        (args.out / f"{package}.md").write_text(text, encoding="utf-8")

    if tables:
        plot_times(tables, title, args.out / f"{package}.png")
        print(f"{text}\nWritten to {args.out / package}.md, .json and .png")
    if failures or not tables:
        sys.exit(f"{failures} of {len(chosen)} cases failed" if failures else "No case could run")


def _in_bfloat16(case: Case) -> Case:
    return replace(case, name=f"{case.name}, bfloat16", dtype=torch.bfloat16)
