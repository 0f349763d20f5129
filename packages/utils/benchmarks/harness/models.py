"""The command line of every package's benchmark of whole models."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from gradops_utils.extension import BuildInfo

from . import command, report
from .training import Outcome, Training, run_training

_HEADER = [
    *("model", "ours, ms", "as", "stock, ms", "as", "speed-up", "target", "peak, MB"),
    *("stock's least peak, MB", "activations", "gradient's error", "losses' error", "control"),
    "yardstick",
]


def time_models(package: str, build: BuildInfo, trainings: Sequence[Training]) -> None:
    parser = command.make_parser(f"Times training steps with and without {package}.", rounds=7)
    modes = "eager", "compiled"
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--channels-last", action="store_true", help="try only that format")
    parser.add_argument("--eager-ours", action="store_true", help="compile only the stock side")
    parser.add_argument(
        "--copies", type=int, default=1, help="of each batch of images, to fill a GPU"
    )
    args = command.start(parser, package, build, [training.name for training in trainings])
    if args.copies < 1:
        parser.error(f"--copies must be at least 1, but is {args.copies}")

    chosen = [
        (training, mode == "compiled")
        for training in trainings
        for mode in args.modes
        if args.only in training.name and (training.compiles or mode == "eager")
    ]
    if not chosen:
        parser.error("Dynamo refuses these stock models, so they run only with --modes=eager")

    suffix = "" if args.as_users_run or args.device.type != "cpu" else "-quiet"
    outcomes, stem = list[Outcome](), args.out / f"{package}-models{suffix}"
    for training, compiled in chosen:
        progress = partial(command.progress, training.name + ", compiled" * compiled)
        outcome = run_training(
            training,
            args.device,
            rounds=args.rounds,
            compiled=compiled,
            progress=progress,
            copies=args.copies,
            compiles_ours=not args.eager_ours,
            tries_contiguous=not args.channels_last,
        )
        progress(f"{outcome.ours[0].ms:.0f} ms, {report.ratio(outcome.speedup)}")
        outcomes.append(outcome)
        rows = [asdict(each) | {"speedup": each.speedup} for each in outcomes]
        results = {"setup": command.setup(args.device, build), "models": rows}
        text = f"{args.title}\n\n{report.grid(_HEADER, [*map(_cells, outcomes)])}\n"
        stem.with_suffix(".json").write_text(json.dumps(results, indent=2) + "\n")
        stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(f"{text}\nWritten to {stem}.md and .json")


def _cells(outcome: Outcome) -> list[str]:
    ours, peer = outcome.ours[0], outcome.peers[0]
    least = min(step.activation_bytes or 0 for step in outcome.peers)
    return [
        outcome.name,
        *(cell for step in (ours, peer) for cell in (f"{step.ms:.0f}", step.setting)),
        report.ratio(outcome.speedup),
        f"{outcome.target:g}x: {'met' if outcome.speedup >= outcome.target else 'MISSED'}",
        f"{ours.peak_bytes / 1e6:.0f}",
        f"{min(step.peak_bytes for step in outcome.peers) / 1e6:.0f}",
        f"{ours.activation_bytes / least:.0%}" if ours.activation_bytes else "",
        f"{outcome.gradient_error:.0e}",
        f"{outcome.loss_error:.0e}",
        f"{outcome.control:.2f}",
        _against_yardstick(outcome) if outcome.yardsticks else "",
    ]


def _against_yardstick(outcome: Outcome) -> str:
    best = outcome.yardsticks[0]
    return f"{report.ratio(outcome.ours[0].ms / best.ms)} the {best.ms:.0f} ms of: {best.setting}"
