"""Trains a small MobileNet from scratch, in stock torch and through `fuse`, side by side.

The data are scikit-learn's handwritten digits, from E. Alpaydin and C. Kaynak, at 64x64.
"""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from harness.measure import peak_bytes
from sklearn.datasets import load_digits
from torch import Tensor, nn

import nhwc_conv

HELD_OUT = 297


def unit(inputs: int, outputs: int, k: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, k, stride, k // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        wide, self.keeps_shape = 4 * inputs, inputs == outputs
        self.branch = nn.Sequential(
            unit(inputs, wide, 1),
            unit(wide, wide, 3, stride=1 if self.keeps_shape else 2, groups=wide),
            unit(wide, outputs, 1)[:2],
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.branch(x)
        return x + y if self.keeps_shape else y


def mobilenet() -> nn.Module:
    blocks = map(InvertedResidual, (16, 16, 32, 32), (16, 32, 32, 64))
    head = unit(64, 128, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(unit(3, 16, 3, stride=2), *blocks, *head)


class Trainer:
    def __init__(self, model: nn.Module, steps: int) -> None:
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        # The rate ends at zero, so that the running statistics catch up with the weights.
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        self.seconds: list[float] = []

    def step(self, images: Tensor, labels: Tensor) -> float:
        began = time.perf_counter()
        loss = F.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        result = loss.item()
        self.seconds.append(time.perf_counter() - began)
        return result

    @torch.no_grad()
    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        return float((self.model.eval()(images).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=64)
    args = parser.parse_args()
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be at least 1")

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # So that the losses can be compared.
    device, digits = torch.device("cuda" if torch.cuda.is_available() else "cpu"), load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 8 - 1
    images = F.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1)
    images = images.contiguous(memory_format=torch.channels_last)  # Stock's faster format.
    labels = torch.tensor(digits.target, device=device)

    stock = mobilenet().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainers = [Trainer(each, args.steps) for each in (stock, nhwc_conv.fuse(copy.deepcopy(stock)))]

    def row(title: str, values: list[float], places: int) -> None:
        print(f"{title:<22}", *(f"{value:>10.{places}f}" for value in values), flush=True)

    print(f"{'on ' + device.type:<22} {'torch':>10} {'fused':>10}")
    for step in range(1, args.steps + 1):
        batch = torch.randint(HELD_OUT, len(images), (args.batch,))
        losses = [each.step(images[batch], labels[batch]) for each in trainers]
        if step in (1, 2, 5, 10, args.steps) or step % 30 == 0:
            row(f"loss at step {step}", losses, 5)
    row("median step, ms", [1e3 * statistics.median(each.seconds) for each in trainers], 1)
    steps = (partial(each.step, images[batch], labels[batch]) for each in trainers)
    row("peak memory, MB", [peak_bytes(each, device) / 1e6 for each in steps], 1)
    held_out = images[:HELD_OUT], labels[:HELD_OUT]
    row("held-out accuracy, %", [100 * each.accuracy(*held_out) for each in trainers], 1)


if __name__ == "__main__":
    main()
