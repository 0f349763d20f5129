"""What `fuse` did, and did not do."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from torch import nn

NOTHING_TO_FUSE = "no norm, add or activation follows it"
NOT_CAPTURED = "it did not run in a captured graph"

_LAYERS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class FusionWarning(UserWarning):
    """Nothing in a model was fused. It still computes what it did."""


@dataclass
class FusionReport:
    """What the model's latest call fused. A convolution is named after its weight's module."""

    fused: dict[str, str] = field(default_factory=dict)
    """For a convolution, or a norm that follows none, its chain: "conv -> norm -> add -> relu"."""

    unfused: dict[str, str] = field(default_factory=dict)
    """For a convolution, why it has no chain, or why that ends early."""

    untraced: dict[str, str] = field(default_factory=dict)
    """For a place in the code, why Dynamo ended a graph there, or could not make one."""

    needs_channels_last: str | None = None
    """The convolutions whose results were transposed back, which a channels_last model spares."""

    def __str__(self) -> str:
        lines = [f"Fused {len(self.fused)} layers."]
        lines += [f"Not traced: {place}: {why}" for place, why in self.untraced.items()]
        lines += [
            f"Not fully fused: {name or 'the model'}: {why}" for name, why in self.unfused.items()
        ]
        return "\n".join([*lines, *filter(None, [self.needs_channels_last])])


class Outcome(NamedTuple):
    chain: str
    obstacle: str | None
    is_transposed_back: bool = False


Names = tuple[str, ...]


class Places:
    """A graph's layers, each with the inputs that its weight comes from, nearest first."""

    def __init__(self, layers: Sequence[tuple[Outcome, list[int]]]) -> None:
        nearest = {indices[0] for _, indices in layers if indices}
        others = {k for _, indices in layers for k in indices} - nearest
        self.layers, self.inputs, self.nearest = layers, [*nearest, *others], len(nearest)


class Journal:
    """Records what graphs ran. A graph may serve many blocks, so weights give the names."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._owners: dict[int, Names] = {}
        self.start(None)

    def start(self, veto: str | None) -> None:
        """Starts a new call. With a `veto`, that call runs the model's own code."""
        self.veto, self.untraced = veto, dict[str, str]()
        self._runs: dict[tuple[Places, tuple[Names | None, ...]], None] = {}

    def note(
        self, places: Places, inputs: Sequence[object], graph_break: tuple[str, str] | None
    ) -> None:
        """Records a graph's run. The names are found now, since FSDP2 soon swaps the weights."""
        if graph_break:
            self.untraced.update([graph_break])
        weights = list(map(id, map(inputs.__getitem__, places.inputs)))
        if not all(map(self._owners.__contains__, weights[: places.nearest])):
            self._find_owners()
        self._runs[places, tuple(map(self._owners.get, weights))] = None

    def _find_owners(self) -> None:
        owners, model = defaultdict[int, Names](tuple), self._model()
        for name, module in () if model is None else model.named_modules():
            for tensor in chain(module.parameters(False), module.buffers(False)):
                owners[id(tensor)] += (f".{name}".partition(".parametrizations.")[0][1:],)
        self._owners = dict(owners)

    def _outcomes(self) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        for places, names in self._runs:
            owners = dict(zip(places.inputs, names, strict=True))
            for number, (outcome, indices) in enumerate(places.layers):
                known = filter(None, map(owners.get, indices))
                for name in next(known, [f"a computed weight ({number})"]):
                    # For a layer that is called several times, the longest chain is kept.
                    if len(outcome.chain) >= len(outcomes.get(name, outcome).chain):
                        outcomes[name] = outcome
        return outcomes

    def report(self, model: nn.Module) -> FusionReport:
        report, outcomes = FusionReport(untraced=dict(self.untraced)), self._outcomes()
        absent = Outcome("conv", self.veto or NOT_CAPTURED)
        layers = {name: absent for name, each in model.named_modules() if isinstance(each, _LAYERS)}
        for name, (steps, obstacle, _) in (layers | outcomes).items():
            if steps != "conv":
                report.fused[name] = steps
            if obstacle or steps == "conv":
                report.unfused[name] = obstacle or NOTHING_TO_FUSE
        if names := [name for name, each in outcomes.items() if each.is_transposed_back]:
            report.needs_channels_last = f"Transposed back to contiguous: {', '.join(names)}"
        return report
