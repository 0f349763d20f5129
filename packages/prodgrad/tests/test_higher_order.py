"""Derivatives of higher order at zeros, in every mix of modes."""

from itertools import product

import pytest
import torch
from torch.func import jacfwd, jacrev

import prodgrad
from prodgrad import reference
from support.recorder import Recorder

OFFSETS = [0, 3, 3, 5]
FUNCTIONS = {
    "prod": lambda m, x: m.prod(x),
    "cumprod": lambda m, x: m.cumprod(x, 0),
    "exclusive-reverse": lambda m, x: m.cumprod(x, 0, exclusive=True, reverse=True),
    "leave_one_out": lambda m, x: m.leave_one_out(x, 0),
    "prod_backward": lambda m, x: m.prod_backward(x[0], x[1:]),
    "segment_prod": lambda m, x: m.segment_prod(x, x.new_tensor(OFFSETS).long()),
    "segment_cumprod": lambda m, x: m.segment_cumprod(
        x, x.new_tensor(OFFSETS).long(), reverse=True
    ),
}


def assert_derivative_is_right(name, modes, patterns, device):
    # Small integers, so that each result is exact.
    points = (torch.tensor(patterns) * torch.tensor([2.0, -3, 5, 7, -4])).to(device)

    def derivative(module):
        function = lambda x: FUNCTIONS[name](module, x)  # noqa: E731
        for mode in modes:
            function = mode(function)
        return torch.vmap(function)(points)

    assert torch.equal(derivative(prodgrad), derivative(reference))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name, device):
    for modes in product([jacfwd, jacrev], repeat=2):
        assert_derivative_is_right(name, modes, list(product([0, 1], repeat=5)), device)


@pytest.mark.once
@pytest.mark.parametrize("name", FUNCTIONS)
def test_third_derivatives(name, device):
    for modes in (jacfwd, jacrev, jacrev), (jacrev, jacfwd, jacfwd):
        assert_derivative_is_right(name, modes, [[1, 0, 1, 1, 1], [0, 1, 0, 0, 1]], device)


@pytest.mark.parametrize("name", ["prod", "cumprod", "segment_prod", "segment_cumprod"])
def test_a_hessian_vector_product_is_a_few_linear_kernels(name, device):
    x = torch.tensor([2.0, 0, 5, 0, 3], device=device, requires_grad=True)
    with Recorder("prodgrad") as recorder:
        loss = FUNCTIONS[name](prodgrad, x).square().sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.autograd.grad(gradient, x, torch.ones_like(x))
    assert len(recorder.calls) == 5
    assert not any("higher" in op.name() for op, *_ in recorder.calls)
    assert all(result.numel() <= len(x) for *_, (result,) in recorder.calls)
