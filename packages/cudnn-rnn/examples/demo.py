"""Trains a character-level language model on Python's reference manual, in torch and cudnn-rnn.

Its lines differ in length. Torch packs them, and cudnn-rnn takes their lengths.
"""

import argparse
import copy
import math
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import cudnn_rnn

LINES = [
    torch.tensor([*f"\n{line.strip()}\n".encode("ascii", "ignore")])
    for topic in topics.values()
    for line in topic.splitlines()
    if line.strip()
]


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, 32), nn.Linear(192, 128)
        self.rnn = nn.LSTM(32, 192, batch_first=True)

    def forward(self, text: Tensor, lengths: Tensor) -> Tensor:
        x = self.embedding(text)
        if isinstance(self.rnn, nn.LSTM):
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])
        return self.head(self.rnn(x, lengths=lengths)[0])


def train_step(model: nn.Module, optimiser: torch.optim.Optimizer, lines: list[Tensor]) -> float:
    """Returns the loss, in bits a character."""
    device, lengths = (
        next(model.parameters()).device,
        torch.tensor([len(line) - 1 for line in lines]),
    )
    text = pad_sequence(lines, batch_first=True).to(device)
    loss = F.cross_entropy(
        model(text[:, :-1], lengths).flatten(0, 1), text[:, 1:].flatten(), ignore_index=0
    )
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item() / math.log(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120, help="batches of 32 lines")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    stock = LanguageModel().to("cuda" if torch.cuda.is_available() else "cpu")
    models = {"torch": stock, "cudnn-rnn": cudnn_rnn.convert(copy.deepcopy(stock))}
    optimisers = {
        name: torch.optim.Adam(model.parameters(), 5e-3) for name, model in models.items()
    }
    times: dict[str, list[float]] = {name: [] for name in models}

    print(f"{'step':>6}{'torch':>10}{'cudnn-rnn':>11}   bits a character")
    for step in range(1, args.steps + 1):
        lines, losses = [LINES[k] for k in torch.randint(len(LINES), (32,))], []
        for name, model in models.items():
            began = time.perf_counter()
            losses.append(train_step(model, optimisers[name], lines))
            times[name].append(1e3 * (time.perf_counter() - began))
        if step == 1 or step % max(args.steps // 12, 1) == 0:
            print(f"{step:>6}{losses[0]:>10.4f}{losses[1]:>11.4f}   {'#' * round(6 * losses[1])}")
    theirs, ours = map(statistics.median, times.values())
    print(f"{'ms':>6}{theirs:>10.1f}{ours:>11.1f}   a step")


if __name__ == "__main__":
    main()
