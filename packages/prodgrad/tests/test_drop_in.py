"""`prod` and `cumprod` take, return and refuse what torch's own do."""

import warnings
from functools import partial

import pytest
import torch

import prodgrad
from support.layouts import LAYOUTS

pytestmark = pytest.mark.once

# `f` is the function, `x` a (2, 3) tensor, and `empty` makes one of the given shape.
CALLS = [
    "f(x, axis=1)",
    "f(x=x, axis=0)",
    "f(a=x, dim=0)",
    "f(x1=x, dim=-1)",
    "f(input=x, dim=0, dtype=None, out=None)",
    "f(x, axis=0, keepdims=True)",
    "f(x, torch.tensor(1))",
    "f(x, 0, dtype=float)",
    "f(x, 0, dtype=int)",
    "f(x, 0, dtype=bool)",
    "f(x, 0, dtype=complex)",
    "f(x)",
    "f()",
    "f(3, 0)",
    "f(x, 2)",
    "f(x, -3)",
    "f(x[0, 0], 1)",
    "f(x[:0], 5)",
    "f(x, 1.0)",
    "f(x, True)",
    "f(x, torch.tensor(True))",
    "f(x, torch.tensor(1.0))",
    "f(x, 0, 1)",
    "f(x, 0, keepdim=None)",
    "f(x, 0, axis=0)",
    "f(x, x=x, dim=0)",
    "f(x, 0, axes=0)",
    "f(x, 0, dtype=0)",
    "f(x, 0, dtype='float32')",
    "f(x.to_sparse(), 0)",
    "f(x.to(torch.float8_e5m2), 0)",
    "f(x, 0, out=empty(0))",
    "f(x, axis=0, out=empty(0))",
    "f(x, 0, out=empty(5))",
    "f(x[0, 0], 0, out=empty(0))",
    "f(x, 0, out=empty(*f(x, 0).shape, 2)[..., 0])",
    "f(x, 0, out=empty(0).double())",
    "f(x, 0, out=empty(0).int())",
    "f(x.int(), 0, out=empty(0))",
    "f(x.int(), 0, out=empty(0).int())",
    "f(x, 0, dtype=torch.float64, out=empty(0).double())",
    "f(x, 0, dtype=torch.float64, out=empty(0))",
    "f(x, 2, out=empty(0))",
    "f(x, 0, out=3)",
    "f(x, 0, out=empty(0).to('meta'))",
    "f(x.requires_grad_(), 0, out=empty(0))",
    "f(x, 0, out=empty(0).requires_grad_())",
    "torch.no_grad()(f)(x.requires_grad_(), 0, out=empty(0))",
    "torch.autocast('cpu')(f)(x.bfloat16(), 0, out=empty(0).bfloat16())",
]
OVERLAPS = [
    "f(x, 1, out=x)",
    "f(x.view(6)[:4], 0, out=x.view(6)[1:5])",
    "f(x.view(6)[:3], 0, out=x.view(6)[3:])",
    "f(x, 0, out=empty(1).expand(2, 3))",
]


def outcome(call, function):
    x = torch.tensor([[1.5, -2, 3], [4, 0.5, -6]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = eval(call, {"f": function, "x": x, "empty": torch.zeros, "torch": torch})
        except Exception as error:
            result = error
    return result, sum("was resized" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("name", "call"),
    [(name, call) for name in ("prod", "cumprod") for call in CALLS]
    + [("cumprod", call) for call in OVERLAPS],
)
def test_as_torch(name, call):
    actual, resizes = outcome(call, getattr(prodgrad, name))
    expected, expected_resizes = outcome(call, getattr(torch, name))
    assert isinstance(actual, type(expected))
    if not isinstance(expected, Exception):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
        assert resizes == expected_resizes


def test_out_is_returned_and_exact():
    x, out = torch.tensor([1e30, 1e30, 1e-30, 0]), torch.empty(())
    assert prodgrad.prod(x[:3], out=out) is out
    assert out == prodgrad.prod(x[:3]) < torch.inf
    expected = prodgrad.cumprod(x, 0, exclusive=True)
    assert prodgrad.cumprod(x, 0, exclusive=True, out=x) is x
    assert torch.equal(x, expected)


def test_out_compiles():
    def function(x, out):
        return prodgrad.cumprod(x, axis=1, out=out) + prodgrad.prod(x, dtype=float)

    x, out = torch.rand(2, 3), torch.empty(2, 3)
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(x, out)
    torch.testing.assert_close((out, result), (x.cumprod(1), x.cumprod(1) + x.prod()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_torchs_strides(layout, device):
    x = layout(torch.rand(2, 3, 4, 5, device=device))
    for name, *args in ("cumprod", 1), ("prod", 2), ("prod", 2, True), ("prod", 1, True):
        assert getattr(prodgrad, name)(x, *args).stride() == getattr(torch, name)(x, *args).stride()


@pytest.mark.parametrize("shape", [(), (1,), (3, 4)])
@pytest.mark.parametrize("function", [prodgrad.prod, prodgrad.cumprod, prodgrad.leave_one_out])
def test_a_result_may_be_changed_in_place(function, shape, device):
    x = torch.randn(shape, device=device, requires_grad=True)
    before, gradient = x.detach().clone(), partial(torch.autograd.grad, inputs=x)
    actual, expected = function(x, 0).mul_(2).relu_(), (function(x, 0) * 2).relu()
    torch.testing.assert_close(gradient(actual.sum()), gradient(expected.sum()), rtol=0, atol=0)
    assert torch.equal(x, before)
