"""Trains a character-level minGRU on Python's reference manual, with `linear_scan` and with a loop.

A minGRU's gates depend only on its input (Feng et al., "Were RNNs All We Needed?", 2024). So its
state, h[t] = (1 - z[t]) * h[t - 1] + z[t] * candidate[t], is a linear scan.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prodgrad

TEXT = torch.tensor([*" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")])
WIDTH, BATCH, LENGTH = 96, 4, 512

Scan = Callable[[Tensor, Tensor, int], Tensor]


def loop(gates: Tensor, inputs: Tensor, dim: int) -> Tensor:
    states = [torch.zeros_like(inputs.select(dim, 0))]
    for gate, input in zip(gates.unbind(dim), inputs.unbind(dim), strict=True):
        states.append(torch.addcmul(input, gate, states[-1]))
    return torch.stack(states[1:], dim)


class MinGRU(nn.Module):
    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self.scan, self.norm, self.linear = scan, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        logits, candidates = self.linear(self.norm(x)).chunk(2, -1)
        z = logits.sigmoid()
        return x + self.scan(1 - z, z * candidates, 1)


def language_model(scan: Scan) -> nn.Module:
    torch.manual_seed(0)
    layers = [MinGRU(scan) for _ in range(3)]
    return nn.Sequential(nn.Embedding(128, WIDTH), *layers, nn.Linear(WIDTH, 128))


def bits_per_character(model: nn.Module, passages: Tensor) -> Tensor:
    logits = model(passages[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten()) / math.log(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=160)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, but is {steps}")

    models = {"linear_scan": language_model(prodgrad.linear_scan), "loop": language_model(loop)}
    optimisers = {name: torch.optim.Adam(each.parameters(), 5e-3) for name, each in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    passages = TEXT.unfold(0, LENGTH + 1, LENGTH)
    passages = passages[torch.randperm(len(passages))]
    held_out, training = passages[:16], passages[16:]

    print(f"{len(TEXT)} characters. Bits for each, on passages that are held out:")
    print(f"{'step':>8}", *(f"{name:>12}" for name in models))
    for step in range(steps + 1):
        if step % max(steps // 8, 1) == 0 or step == steps:
            with torch.no_grad():
                losses = [bits_per_character(each, held_out) for each in models.values()]
            print(f"{step:8}", *(f"{loss:12.3f}" for loss in losses), flush=True)
        if step == steps:
            break
        batch = training[torch.randint(len(training), (BATCH,))]
        for name, model in models.items():
            began = time.perf_counter()
            optimisers[name].zero_grad()
            bits_per_character(model, batch).backward()
            optimisers[name].step()
            seconds[name].append(time.perf_counter() - began)
    print(f"{'ms/step':>8}", *(f"{1e3 * statistics.median(s):12.1f}" for s in seconds.values()))


if __name__ == "__main__":
    main()
