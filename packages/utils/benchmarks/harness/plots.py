"""A run's times as a plot. The GPU check runs without matplotlib, so import this late."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .case import Table
from .report import ratio


def plot_times(tables: Sequence[Table], title: str, path: Path) -> None:
    rows = [row for table in tables for row in table.rows]
    labels = [f"{table.name}: {row.name}" for table in tables for row in table.rows]
    figure = Figure(figsize=(11, 1.6 + 0.42 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    peers = [row.peer_ms[row.best_peer] for row in rows]
    axes.barh([y - 0.2 for y in places], peers, 0.4, color="#b8b8b8", label="fastest stock peer")
    axes.barh([y + 0.2 for y in places], [row.ms for row in rows], 0.4, label="gradops")
    axes.plot([row.floor_ms for row in rows], [y + 0.2 for y in places], "k|", label="floor")
    for y, row in enumerate(rows):
        axes.text(max(row.ms, row.floor_ms) * 1.08, y + 0.22, ratio(row.speedup), va="center")
    axes.set_yticks(places, labels, parse_math=False)
    axes.set_title(title, parse_math=False)
    axes.set(xscale="log", xlabel="ms", ylim=(len(rows) - 0.4, -0.6))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
