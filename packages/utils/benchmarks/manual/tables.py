"""The published results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .results import Entry, Run, is_sweep, on_one_processor

PACKAGES = "nhwc-conv", "convgrad", "aggregation", "cudnn-rnn", "prodgrad"

_DROP_INS = {
    "convgrad": "`convgrad.convert`",
    "causal": "`causal_conv1d_fn`",
    "fuse": "`nhwc_conv.fuse`",
    "cudnn-rnn": "`cudnn_rnn.convert`",
    "prodgrad": "`prod`, `cumprod`",
}
_HEADLINE_MODELS = (
    ("nhwc-conv", "MobileNetV2, from scratch"),
    ("nhwc-conv", "EfficientNet-B0, from scratch"),
    ("nhwc-conv", "ResNet-50, from scratch"),
    ("convgrad", "DP-SGD, small CNN, ghost"),
    ("cudnn-rnn", "bidirectional GRU"),
)


class Model(NamedTuple):
    package: str
    eager: Entry
    """With the default allocator."""

    quiet: Entry | None
    compiled: Entry | None


def regions(runs: Mapping[str, Run]) -> dict[str, str]:
    """The text of each region that a page may mark."""
    models = models_of(runs)
    return {
        "machine": _machine(runs),
        "headline": _headline(models),
        "models": _models(models),
        "calls": calls(runs["calls"].entries),
        "sweep": _sweep([runs[name] for name in runs if is_sweep(name)]),
        **{package: _groups(runs[package].entries) for package in PACKAGES},
    }


def models_of(runs: Mapping[str, Run]) -> list[Model]:
    def by_name(run: str) -> dict[str, Entry]:
        return {each["name"]: each for each in runs[run].entries} if run in runs else {}

    found = []
    for package in PACKAGES:
        eager, quiet = by_name(f"{package}-models"), by_name(f"{package}-models-quiet")
        for name in (name for name in eager if not name.endswith("compiled")):
            compiled = quiet.get(f"{name}, compiled")
            found.append(Model(package, eager[name], quiet.get(name), compiled))
    return found


def calls(entries: Sequence[Entry]) -> str:
    header = "call", "Python frames, forward + backward", "with `backward()`"
    rows = [
        [
            each["name"],
            " + ".join(map(str, each["frames"])),
            *(f"{1e3 * ms['ours']:.0f} ({1e3 * ms['stock']:.0f})" for ms in each["ms"].values()),
        ]
        for each in entries
    ]
    return _table([*header, "with `autograd.grad`", "under `no_grad`"], rows)


def ratio(value: float) -> str:
    return f"{value:.{2 if value < 2 else 1 if value < 20 else 0}f}×"


def _machine(runs: Mapping[str, Run]) -> str:
    (processor,) = {run.setup["processor"] for run in on_one_processor(runs)}
    releases = sorted({run.setup["torch"].partition("+")[0] for run in runs.values()})
    return f"**{processor}**, under torch {' or '.join(releases)}."


def _headline(models: Sequence[Model]) -> str:
    named = {(each.package, each.eager["name"]): each.eager for each in models}
    rows = [
        [name, f"`{package}`", ratio(each["speedup"]), f"{_peak_share(each):.0%}"]
        for package, name in _HEADLINE_MODELS
        for each in [named[package, name]]
    ]
    return _table(["training step", "package", "speed-up", "peak memory, of stock's"], rows)


def _models(models: Sequence[Model]) -> str:
    header = "model", "batch", "package", "ours, ms", "stock, ms", "speed-up", "quiet allocator"
    rows = [
        [
            eager["name"].replace("31x31", "31×31"),
            str(eager["batch"]),
            package,
            *(f"{eager[side][0]['ms']:.0f}" for side in ("ours", "peers")),
            f"**{ratio(eager['speedup'])}**",
            *(ratio(each["speedup"]) if each else "" for each in (quiet, compiled)),
            f"{eager['ours'][0]['peak_bytes'] / 1e6:.0f} ({_peak_share(eager):.0%})",
        ]
        for package, eager, quiet, compiled in models
    ]
    return _table([*header, "both compiled", "peak, MB (of stock's)"], rows)


def _peak_share(model: Entry) -> float:
    return model["ours"][0]["peak_bytes"] / min(each["peak_bytes"] for each in model["peers"])


def _groups(groups: Sequence[Entry]) -> str:
    def cells(group: Entry) -> list[str]:
        rows = group["rows"]
        slowest = min(rows, key=lambda row: row["speedup"])
        peak = sum(row["peak_bytes"] for row in rows) / sum(row["peer_peak_bytes"] for row in rows)
        return [
            f"{group['name']} ({len(rows)})",
            f"**{ratio(group['speedup'])}**",
            _span(ratio(each) for each in sorted(row["speedup"] for row in rows)) * (len(rows) > 1),
            f"{slowest['name']}, against {slowest['best_peer']}",
            _span(f"{each:.1f}" for each in sorted(row["ms"] / row["floor_ms"] for row in rows)),
            "" if "JAX" in group["name"] else f"{peak:.0%}",  # Only torch's memory is counted.
        ]

    header = "group (cases)", "speed-up", "range", "the case that gains least", "time over floor"
    return _table([*header, "peak, of the peer's"], map(cells, groups))


def _sweep(runs: Sequence[Run]) -> str:
    def cells(run: Run, each: Entry) -> list[str]:
        worst = each["worst"][0]
        return [
            _DROP_INS[each["name"]],
            run.setup["isa"].upper(),
            f"**{ratio(each['speedup'])}**",
            f"{each['cliffs']} of {each['long']}",
            f"{ratio(worst['stock_ms'] / worst['ms'])}: {worst['name'].replace('->', ' → ')}",
        ]

    rows = [
        cells(run, each)
        for name in _DROP_INS
        for run in reversed(runs)
        for each in run.entries
        if each["name"] == name
    ]
    table = _table(["drop-in", "kernels", "speed-up", "below 0.9×", "the worst"], rows)
    places = [f"{run.setup['isa'].upper()} on {run.setup['processor']}" for run in reversed(runs)]
    return f"{table}\n\nThe sweep ran with {', and '.join(places)}."


def _span(ascending: Iterable[str]) -> str:
    values = list(ascending)
    return " to ".join(dict.fromkeys([values[0], values[-1]]))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns that no row fills."""
    columns = [each for each in zip(header, *rows, strict=True) if any(each[1:])]
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])
