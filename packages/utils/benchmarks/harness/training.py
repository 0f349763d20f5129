"""Whole training steps: a model on our layers, against itself in each stock setting."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from .measure import contest, peak_bytes

Batch = Sequence[Tensor]
"""The model's arguments, and then the labels."""

Change = Callable[[nn.Module], nn.Module]
Criterion = Callable[[Tensor, Tensor], Tensor]


def unchanged(model: nn.Module) -> nn.Module:
    return model


def with_sgd(model: nn.Module, lr: float = 1e-3) -> tuple[nn.Module, Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, SGD(trained, lr=lr, momentum=0.9)


def cross_entropy(model: nn.Module, optimizer: Optimizer) -> Criterion:
    return F.cross_entropy


@dataclass(frozen=True)
class Training:
    name: str
    build: Callable[[], nn.Module]
    """A classifier that draws no random numbers. Each contender changes a copy of it."""

    batches: Callable[[], Sequence[Batch]]
    ours: Change
    target: float
    peers: Mapping[str, Change] = field(default_factory=lambda: {"torch": unchanged})
    prepare: Callable[[nn.Module], tuple[nn.Module, Optimizer]] = with_sgd
    criterion: Callable[[nn.Module, Optimizer], Criterion] = cross_entropy
    yardsticks: Mapping[str, Change] = field(default_factory=dict)
    """Models that train by plain SGD, whatever the others do. They are timed, and not compared."""

    takes_images: bool = True
    """If so, each contender runs both contiguous and channels_last."""

    trusts_channels_last: bool = True
    """Whether the peers are right in that format. If not, they are timed in it all the same."""

    compiles: bool = True
    """Whether Dynamo takes the stock model."""

    compiled_target: float | None = None
    """The target against compiled stock, if that differs."""

    weighs_activations: bool = False


@dataclass(frozen=True)
class Step:
    """What a contender's training step takes."""

    setting: str
    ms: float
    peak_bytes: int
    activation_bytes: int | None = None


@dataclass(frozen=True)
class Outcome:
    name: str
    batch: int
    target: float
    ours: list[Step]
    """The fastest first, like the next."""

    peers: list[Step]
    yardsticks: list[Step]
    control: float
    gradient_error: float
    loss_error: float
    losses: list[float]

    @property
    def speedup(self) -> float:
        return self.peers[0].ms / self.ours[0].ms


class Trainer:
    def __init__(
        self,
        training: Training,
        model: nn.Module,
        batches: Sequence[Batch],
        layout: torch.memory_format,
        compiled: bool,
    ) -> None:
        self.model, self.optimizer = training.prepare(model)
        self.criterion = training.criterion(self.model, self.optimizer)
        self.forward = torch.compile(self.model, dynamic=False) if compiled else self.model
        self.batches = [
            [t.contiguous(memory_format=layout) if t.dim() == 4 else t for t in batch]
            for batch in batches
        ]

    def step(self, batch: int = 0, gradients: list[Tensor] | None = None) -> float:
        """Returns the loss, and adds to `gradients`. Only one batch is timed, since they differ."""
        *inputs, labels = self.batches[batch]
        loss = self.criterion(self.forward(*inputs), labels)
        loss.backward()
        self.optimizer.step()
        if gradients is not None:
            # They are copied, since Opacus's optimizers zero a gradient in place.
            grads = (p.grad for p in self.model.parameters())
            gradients += [grad.flatten().clone() for grad in grads if grad is not None]
        self.optimizer.zero_grad()
        return loss.item()

    def trace(self) -> tuple[Tensor, Tensor]:
        """The first step's gradient, and each step's loss."""
        torch.manual_seed(0)  # For an optimizer that adds noise.
        gradients: list[Tensor] = []
        losses = [self.step(k, None if k else gradients) for k in range(len(self.batches))]
        return torch.cat(gradients).double(), torch.tensor(losses, dtype=torch.float64)

    def peak_bytes(self, device: torch.device) -> int:
        state = [value for each in self.optimizer.state.values() for value in each.values()]
        held = *self.model.state_dict().values(), *state, *self.batches[0]
        return sum(t.nbytes for t in held if torch.is_tensor(t)) + peak_bytes(self.step, device)

    def activation_bytes(self, device: torch.device) -> int:
        """The peak of both passes, when the parameters' gradients are there already."""
        *inputs, labels = self.batches[0]

        def passes() -> None:
            self.criterion(self.forward(*inputs), labels).backward()

        passes()
        peak = peak_bytes(passes, device)
        self.optimizer.zero_grad()
        return peak


def run_training(
    training: Training,
    device: torch.device,
    *,
    rounds: int,
    compiled: bool,
    progress: Callable[[str], None],
    copies: int = 1,
    compiles_ours: bool = True,
    tries_contiguous: bool = True,
) -> Outcome:
    """A batch of images is made of that many `copies` of itself."""
    torch.manual_seed(0)
    torch.compiler.reset()
    stock = training.build().to(device)
    batches = [[tensor.to(device) for tensor in batch] for batch in training.batches()]
    if training.takes_images:
        batches = [[torch.cat([tensor] * copies) for tensor in batch] for batch in batches]
    layouts = {"": torch.contiguous_format} if tries_contiguous or not training.takes_images else {}
    layouts |= {", channels_last": torch.channels_last} if training.takes_images else {}

    def trainers(
        changes: Mapping[str, Change], compiled: bool = compiled, training: Training = training
    ) -> dict[str, Trainer]:
        return {
            name + suffix: Trainer(
                training, change(_copy(stock, layout)), batches, layout, compiled
            )
            for name, change in changes.items()
            for suffix, layout in layouts.items()
        }

    ours = trainers({"ours": training.ours}, compiled and compiles_ours)
    peers = trainers(training.peers)
    everyone, traces = peers | ours, {}
    for name, trainer in everyone.items():
        progress(f"training {name}")
        traces[name] = trainer.trace()
    is_picky = tries_contiguous and not training.trusts_channels_last
    witnesses = [traces[name] for name in (training.peers if is_picky else peers)]
    if compiled:
        # Inductor gives both layouts the same kernels, so alone they would show no spread.
        progress("training the peers eagerly")
        witnesses += [each.trace() for each in trainers(training.peers, compiled=False).values()]
    gradient_error, loss_error = (
        _check_agreement(what, [traces[n][k] for n in ours], [trace[k] for trace in witnesses])
        for k, what in enumerate(["gradients", "losses"])
    )

    plain = replace(training, prepare=with_sgd, criterion=cross_entropy)
    yardsticks = trainers(training.yardsticks, training=plain)
    for trainer in yardsticks.values():
        trainer.step()  # The optimizer's state counts in the peak.
    everyone |= yardsticks

    progress("measuring memory")
    peaks = {name: trainer.peak_bytes(device) for name, trainer in everyone.items()}
    weighed = everyone if training.weighs_activations else {}
    activations = {name: trainer.activation_bytes(device) for name, trainer in weighed.items()}

    progress("timing")
    if device.type == "cpu":
        # A heap that keeps its memory still creeps up as it fragments, and whoever is running pays.
        torch.ones(3 * max(peaks.values()), dtype=torch.uint8)
    sides = ours | yardsticks, peers
    mine, theirs = ({name: each.step for name, each in side.items()} for side in sides)
    times, control = contest(mine, theirs, device, rounds)

    def ranked(group: Mapping[str, Trainer]) -> list[Step]:
        names = sorted(group, key=times.__getitem__)
        return [Step(name, times[name], peaks[name], activations.get(name)) for name in names]

    return Outcome(
        name=training.name + (", compiled" if compiles_ours else ", stock compiled") * compiled,
        batch=len(batches[0][-1]),
        target=(compiled and training.compiled_target) or training.target,
        ours=ranked(ours),
        peers=ranked(peers),
        yardsticks=ranked(yardsticks),
        control=control,
        gradient_error=gradient_error,
        loss_error=loss_error,
        losses=traces[next(iter(ours))][1].tolist(),
    )


def _copy(model: nn.Module, layout: torch.memory_format) -> nn.Module:
    return copy.deepcopy(model).to(memory_format=layout)  # type: ignore[call-overload]


def _check_agreement(what: str, ours: Sequence[Tensor], peers: Sequence[Tensor]) -> float:
    """A deep network magnifies rounding errors, so the stock settings' own spread is the scale."""

    def distance(one: Tensor, other: Tensor) -> float:
        return float(torch.dist(one, other) / other.norm())

    spread = max((distance(*pair) for pair in combinations(peers, 2)), default=0)
    errors = [min(distance(mine, peer) for peer in peers) for mine in ours]
    if not all(error <= max(4 * spread, 1e-4) for error in errors):
        raise AssertionError(f"the {what} are off by {errors}, and stock settings by {spread:.2g}")
    return max(errors)
