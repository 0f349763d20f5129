"""A ResNet, and the blocks of a diffusion UNet, that need only torch."""

from torch import Tensor, nn


def normalised(inputs: int, outputs: int, k: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, k, stride, padding=k // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(normalised(inputs, width, 1), nn.ReLU(True)),
            *(normalised(width, width, 3, stride), nn.ReLU(True)),
            normalised(width, 4 * width, 1),
        )
        keeps_shape = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else normalised(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet50(width: int = 64, most_blocks: int = 6) -> nn.Module:
    layers = [normalised(3, width, 7, stride=2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(min(blocks, most_blocks)):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(Bottleneck(inputs, width << stage, stride))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class UNetBlock(nn.Module):
    """As in Stable Diffusion. The time step's embedding is added between the convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, 1, 1)
            )
            for _ in range(2)
        )
        self.time = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        embedding = self.time(x.new_ones(len(x), x.shape[1]))
        result: Tensor = x + self.second(self.first(x) + embedding[..., None, None])
        return result


def unet_blocks(channels: int = 320, blocks: int = 2) -> nn.Module:
    """The top level of such a UNet, between a stem and a classifier that cost next to nothing."""
    stem, head = nn.Conv2d(3, channels, 3, 1, 1), nn.Linear(channels, 8)
    body = (UNetBlock(channels) for _ in range(blocks))
    return nn.Sequential(stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
