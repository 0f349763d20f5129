"""`torch.fx` records each call as one node, which runs our kernels at any size."""

import pickle

import pytest
import torch
from torch import fx, nn

import aggregation as ag

pytestmark = pytest.mark.once


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            ag.Involution(4, 3, group_channels=2), ag.CARAFEPack(4, 2, 3, compressed_channels=4)
        )
        self.correlation = ag.Correlation(padding=1, groups=2, share="block")
        self.aggregation = ag.Aggregation(padding=1, share="block", softmax=True)
        self.subtraction, self.subtraction2 = ag.Subtraction(2, 2), ag.Subtraction2(padding=1)
        self.carafe, self.convex = ag.CARAFE(3, 1, 2), ag.ConvexUpsample(2)
        self.masks = nn.Conv2d(4, 36, 1)

    def forward(self, x):
        x = self.layers(x)
        masks = self.masks(x)
        return (
            self.aggregation(x, self.correlation(x, x.sin())),
            self.subtraction(x),
            ag.aggregation_zeropad(x, self.subtraction2(x, x.cos()), padding=1),
            self.carafe(x, nn.functional.pixel_shuffle(masks, 2)),
            self.convex(x, masks),
        )


def test_a_traced_model_is_the_same_model():
    model = Everything().eval()
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    assert ag.involution in {node.target for node in traced.graph.nodes}
    for shape in (2, 4, 5, 6), (1, 4, 3, 7):
        x = torch.randn(shape, requires_grad=True)
        outputs = traced(x), model(x)
        grads = [torch.autograd.grad(sum(y.square().sum() for y in ys), x) for ys in outputs]
        torch.testing.assert_close(*outputs, rtol=0, atol=0)
        torch.testing.assert_close(*grads)


def test_only_the_second_tensor_is_traced():
    x, weight = torch.randn(1, 2, 4, 4), torch.randn(1, 1, 9, 4)
    traced = fx.symbolic_trace(lambda weight: ag.aggregation(x, weight))
    assert torch.equal(traced(weight), ag.aggregation(x, weight))


def test_arguments_are_checked_when_the_graph_runs():
    traced = fx.symbolic_trace(ag.Aggregation())
    with pytest.raises(ValueError, match="weight must have shape"):
        traced(torch.ones(1, 2, 4, 4), torch.ones(1, 1, 9, 5))
