"""DP-SGD on handwritten digits through Opacus, with and without convgrad.

The digits are the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak), which
ships with scikit-learn. Every run has the same initial weights, batches and noise.
"""

import argparse
import statistics
import time
import warnings
from typing import NamedTuple

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import convgrad

HELD_OUT = 360
DELTA = 1e-4


class Result(NamedTuple):
    step_ms: float
    accuracy: float
    epsilon: float


def digits() -> tuple[Tensor, Tensor]:
    """Shuffled, standardised, and enlarged from 8x8 to 16x16."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(
        images.float().view(-1, 1, 8, 8), scale_factor=2, mode="bilinear"
    )
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return ((images - images.mean()) / images.std())[order], labels[order]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(32, 32, 5, padding=2, groups=32),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Tanh(),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(images: Tensor, labels: Tensor, mode: str, epochs: int, *, convert: bool) -> Result:
    torch.manual_seed(0)
    model = convgrad.convert(network()) if convert else network()
    criterion, engine = nn.CrossEntropyLoss(), PrivacyEngine(accountant="rdp")
    private, optimizer, *rest, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), batch_size=128),
        noise_multiplier=1.5,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    if mode == "ghost":
        (criterion,) = rest

    times = []
    for _ in range(epochs):
        for batch, targets in loader:
            began = time.perf_counter()
            optimizer.zero_grad()
            criterion(private(batch), targets).backward()
            optimizer.step()
            times.append(time.perf_counter() - began)

    with torch.no_grad():
        is_right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    return Result(
        1e3 * statistics.median(times), is_right.float().mean().item(), engine.get_epsilon(DELTA)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error(f"--epochs must be at least 1, but is {epochs}")
    # The seeded noise makes the runs comparable. Real training needs Opacus's secure mode.
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")

    images, labels = digits()
    print(f"{'clipping':10}{'layers':10}{'step, ms':>10}{'accuracy':>10}{'epsilon':>10}")
    for name in ("stock", "convgrad"):
        if name == "convgrad":
            convgrad.opacus.register()
        for mode in ("hooks", "ghost"):
            step_ms, accuracy, epsilon = train(
                images, labels, mode, epochs, convert=name != "stock"
            )
            print(f"{mode:10}{name:10}{step_ms:10.1f}{accuracy:10.1%}{epsilon:10.2f}", flush=True)


if __name__ == "__main__":
    main()
