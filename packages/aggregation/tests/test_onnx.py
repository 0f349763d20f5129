"""A model with every op exports as standard operators, which onnxruntime runs at any size."""

import pytest
import torch
from torch import nn

import aggregation

pytestmark = [pytest.mark.once, pytest.mark.example]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.involution = aggregation.Involution(16, 3)
        self.carafe = aggregation.CARAFEPack(16, 2, 3, compressed_channels=4)
        self.masks = nn.Conv2d(16, 36, 1)

    def forward(self, x):
        x = self.involution(x).tanh()
        window = {"kernel_size": 3, "dilation": 2, "pad_mode": "shift", "share": "block"}
        scores = aggregation.correlation(x, x.sin(), groups=2, **window)
        x = aggregation.aggregation(x, scores, softmax=True, **window)
        for mode in "reflect", "replicate", "circular":
            differences = aggregation.subtraction(x[:, :4], padding=1, pad_mode=mode)
            x = aggregation.aggregation(x, differences.tanh() / 3, padding=1, pad_mode=mode)
        masks = self.masks(x)
        return (
            self.carafe(x),
            aggregation.convex_upsample(x, masks, 2),
            aggregation.carafe(x, nn.functional.pixel_shuffle(masks, 2), 3, 1, 2),
            aggregation.subtraction2(x, x.cos(), 2, 2),
        )


def test_onnxruntime_agrees(tmp_path):
    import onnx
    import onnxruntime

    model, path = Everything().eval(), tmp_path / "model.onnx"
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    torch.onnx.export(model, (torch.randn(2, 16, 8, 10),), path, dynamic_shapes=(sizes,))
    assert {node.domain for node in onnx.load(path).graph.node} == {""}

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for x in torch.randn(2, 16, 8, 10), torch.randn(3, 16, 11, 7):
        outputs = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), model(x))
