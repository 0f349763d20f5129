"""The published results as plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Entry, Run
from .tables import PACKAGES, Model, models_of, ratio


def draw(runs: Mapping[str, Run], folder: Path) -> None:
    _models(models_of(runs)).savefig(folder / "models.png", dpi=100)
    for package in PACKAGES:
        _groups(runs[package].entries).savefig(folder / f"{package}.png", dpi=100)


def _groups(groups: Sequence[Entry]) -> Figure:
    figure, axes = _speedups([each["name"] for each in groups], "over the fastest peer")
    cases = [(row["speedup"], y) for y, group in enumerate(groups) for row in group["rows"]]
    axes.plot(*zip(*cases, strict=True), "o", alpha=0.45, markeredgewidth=0, label="a case")
    means = [each["speedup"] for each in groups]
    axes.plot(means, range(len(groups)), "k|", markersize=13, label="the geometric mean")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _models(models: Sequence[Model]) -> Figure:
    names = [each.eager["name"] for each in models]
    figure, axes = _speedups(names, "of an eager training step, with the default allocator")
    packages = dict.fromkeys(each.package for each in models)
    for package in packages:
        own = {y: each.eager["speedup"] for y, each in enumerate(models) if each.package == package}
        axes.barh(list(own), [each - 1 for each in own.values()], 0.7, left=1, label=package)
        for y, speedup in own.items():
            axes.text(max(speedup, 1) * 1.02, y, ratio(speedup), va="center")
    figure.legend(loc="outside lower center", ncols=len(packages), frameon=False)
    return figure


def _speedups(names: Sequence[str], of_what: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, 1.2 + 0.27 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel=f"speed-up {of_what}", xmargin=0.1, ylim=(len(names) - 0.4, -0.6))
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    return figure, axes
