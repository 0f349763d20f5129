"""The published results: a JSON file for each kind of run, whose entries a later run replaces."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Entry = dict[str, Any]


class Refused(Exception):
    """The results cannot stand beside those that are published."""


class Run(NamedTuple):
    setup: Entry
    entries: list[Entry]
    """Each has a name: a group of cases, a model, a drop-in or a call."""


def load(folder: Path) -> dict[str, Run]:
    files = sorted(folder.glob("*.json"))
    return {file.stem: Run(**json.loads(file.read_bytes())) for file in files}


def is_sweep(name: str) -> bool:
    """Each instruction set's sweep names its own processor, since no other figure refers to it."""
    return name.startswith("sweep")


def on_one_processor(runs: Mapping[str, Run]) -> list[Run]:
    return [run for name, run in runs.items() if not is_sweep(name)]


def publish(sources: list[Path], folder: Path) -> None:
    """Adds the files that benchmarks wrote. If one is refused, none is added."""
    runs = load(folder)
    for source in sources:
        name, run = _read(source)
        if not run.entries:
            raise Refused(f"{source} has no whole group that met all its peers")
        if is_sweep(name) and name in runs and runs[name].setup != run.setup:
            del runs[name]
        for other in () if is_sweep(name) else on_one_processor(runs):
            if other.setup["processor"] != run.setup["processor"]:
                raise Refused(
                    f"{source} is from {run.setup['processor']}, and other results are from "
                    f"{other.setup['processor']}. Empty {folder}, and time everything on one."
                )
        older = runs[name].entries if name in runs else []
        entries = {entry["name"]: entry for entry in (*older, *run.entries)}
        runs[name] = Run(run.setup, list(entries.values()))
    folder.mkdir(parents=True, exist_ok=True)
    for name, run in runs.items():
        (folder / f"{name}.json").write_text("".join(_lines(run)), encoding="utf-8")


def _read(source: Path) -> tuple[str, Run]:
    found = json.loads(source.read_bytes(), parse_float=lambda text: float(f"{float(text):.4g}"))
    setup = {key: found["setup"][key] for key in ("processor", "isa", "torch")}
    if "models" in found:
        return source.stem, Run(setup, found["models"])
    if not any(found["setup"]["environment"].values()):
        raise Refused(f"{source} ran with --as-users-run, which only whole models are shown with")
    if "groups" in found:
        return source.stem, Run(setup, [each for each in found["groups"] if each["is_whole"]])
    return source.stem, Run(setup, found["entries"])


def _lines(run: Run) -> Iterator[str]:
    """An entry to a line, so that a diff shows which were timed again."""
    yield f'{{"setup": {json.dumps(run.setup)}, "entries": [\n'
    yield ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in run.entries)
    yield "\n]}\n"
