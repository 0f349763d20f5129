"""One small network, in stock torch and in each way of putting it on convgrad."""

import torch
import torch.nn.functional as F
from torch import nn

import convgrad

WAYS = ["converted", "constructed", "functions"]


class Network(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.stem = layers.Conv2d(3, 8, 3, stride=2, padding=1)
        self.relu = nn.ReLU()
        self.depthwise = layers.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect")
        self.up = layers.ConvTranspose2d(8, 4, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x):
        return self.up(self.depthwise(self.relu(self.stem(x))))


class OnTorchsFunctions(Network):
    def forward(self, x):
        x = F.conv2d(x, self.stem.weight, self.stem.bias, 2, 1)
        x = F.pad(self.relu(x), [1, 1, 1, 1], "reflect")
        x = F.conv2d(x, self.depthwise.weight, self.depthwise.bias, groups=8)
        return F.conv_transpose2d(x, self.up.weight, self.up.bias, 2, 1, 1)


class OnOurFunctions(Network):
    def forward(self, x):
        x = convgrad.conv2d(x, self.stem.weight, self.stem.bias, 2, 1)
        x = F.pad(self.relu(x), [1, 1, 1, 1], "reflect")
        x = convgrad.conv2d(x, self.depthwise.weight, self.depthwise.bias, groups=8)
        return convgrad.conv_transpose2d(x, self.up.weight, self.up.bias, 2, 1, 1)


def networks(way):
    """The stock network and ours, with the same weights."""
    if way == "functions":
        stock, ours = OnTorchsFunctions(nn), OnOurFunctions(nn)
    else:
        stock = Network(nn)
        ours = convgrad.convert(Network(nn)) if way == "converted" else Network(convgrad)
    ours.load_state_dict(stock.state_dict())
    return stock.eval(), ours.eval()


def images(batch=2, height=12, width=14):
    return torch.randn(batch, 3, height, width)


class Gradients(nn.Module):
    """Every gradient of one layer."""

    def __init__(self, weight_size, **geometry):
        super().__init__()
        self.weight, self.geometry = nn.Parameter(torch.randn(weight_size)), geometry
        self.weight_size = weight_size

    def forward(self, x, dy):
        return (
            *convgrad.conv_backward(dy, x, self.weight, **self.geometry),
            convgrad.grad_input(x.shape, self.weight, dy, **self.geometry),
            convgrad.grad_weight(x, self.weight_size, dy, **self.geometry),
            convgrad.per_sample_grad_weight(x, self.weight.shape, dy, **self.geometry),
            convgrad.per_sample_grad_norm(x, self.weight_size, dy, **self.geometry),
        )

    def inputs(self, batch, size):
        geometry, (first, second, *kernel) = dict(self.geometry), self.weight_size
        is_transposed = geometry.pop("transposed", False)
        channels = first if is_transposed else second * geometry.get("groups", 1)
        x = torch.randn(batch, channels, *range(size, size + len(kernel)))
        if is_transposed:
            y = convgrad.reference.conv_transpose(x, self.weight, output_padding=1, **geometry)
        else:
            y = convgrad.reference.conv(x, self.weight, **geometry)
        return x, torch.randn(y.shape)


GRADIENTS = {
    "strided": lambda: Gradients((6, 2, 3, 2), stride=(2, 3), padding=(1, 0), groups=2),
    "reflect": lambda: Gradients((3, 2, 4, 3), padding="same", padding_mode="reflect"),
    "replicate": lambda: Gradients((3, 2, 3), padding=3, dilation=2, padding_mode="replicate"),
    "circular": lambda: Gradients((2, 1, 3, 3, 2), padding=1, groups=2, padding_mode="circular"),
    "wrapped twice": lambda: Gradients((3, 2, 5), padding=25, padding_mode="circular"),
    "transposed": lambda: Gradients((4, 3, 3, 3), stride=2, padding=1, groups=2, transposed=True),
    "transposed, dilated": lambda: Gradients((4, 3, 3), dilation=2, transposed=True),
}
