"""What the functions take and return, beside torch's own."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import prodgrad
from prodgrad import cumprod, leave_one_out, prod, reference, segment_cumprod, segment_prod
from support.layouts import LAYOUTS
from support.recorder import Recorder

OTHER_DTYPES = [torch.bool, torch.uint8, torch.int32, torch.complex64]


@pytest.mark.once
def test_the_public_names():
    assert all(hasattr(prodgrad, name) for name in prodgrad.__all__)
    assert prodgrad.__version__ == prodgrad.build_info()["version"]


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3), (2, 1, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, *OTHER_DTYPES], ids=str)
def test_as_torch(shape, dtype, device):
    x = torch.randint(4, shape).to(device, dtype)
    torch.testing.assert_close(prod(x), torch.prod(x))
    for dim in range(-max(len(shape), 1), max(len(shape), 1)):
        torch.testing.assert_close(cumprod(x, dim), torch.cumprod(x, dim))
        for keepdim in (False, True):
            torch.testing.assert_close(prod(x, dim, keepdim), torch.prod(x, dim, keepdim))


@pytest.mark.once
@pytest.mark.parametrize("dtype", OTHER_DTYPES, ids=str)
@pytest.mark.parametrize("size", [0, 3])
def test_other_dtypes_take_every_option(dtype, size, device):
    x = torch.randint(4, (2, size, 4)).to(device, dtype)
    for name, options in [
        ("prod", {"dim": (0, -1)}),
        ("prod", {"keepdim": True}),
        ("cumprod", {"dim": 1, "exclusive": True}),
        ("cumprod", {"dim": 1, "exclusive": True, "reverse": True}),
    ]:
        actual = getattr(prodgrad, name)(x, **options)
        expected = getattr(reference, name)(x.to(torch.complex128), **options)
        assert actual.dtype == torch.prod(x).dtype
        assert torch.equal(actual.to(torch.complex128), expected)


@pytest.mark.parametrize("source", [torch.int32, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.float16, torch.float32, torch.float64], ids=str
)
def test_dtype_casts_the_input_first(source, dtype, device):
    x = (torch.rand(5, 6) * 2 + 1).to(device, source)
    x.requires_grad_(x.is_floating_point() and dtype.is_floating_point)
    for function in (prod, cumprod):
        actual, expected = function(x, 1, dtype=dtype), function(x.to(dtype), 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        if x.requires_grad:
            grads = (torch.autograd.grad(y.sum(), x) for y in (actual, expected))
            torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_widening_to_float32_makes_no_copy(device):
    x = torch.rand(5, 6).to(device, torch.bfloat16)
    with Recorder("prodgrad") as recorder:
        prod(x, 1, dtype=torch.float32)
    ((_, args, _),) = recorder.calls
    assert args[0] is x


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_the_dtypes_that_torch_gives(dtype, device):
    x, offsets = torch.rand(4, 3).to(device, dtype), torch.tensor([0, 4], device=device)
    with torch.autocast(device, dtype):
        totals = torch.prod(x, 0), prod(x, 0), segment_prod(x, offsets)
        assert leave_one_out(x, 0).dtype == dtype
        running = torch.cumprod(x, 0), cumprod(x, 0), segment_cumprod(x, offsets)
    assert {total.dtype for total in totals} == {torch.float32}
    assert len({output.dtype for output in running}) == 1


def test_segments_by_hand(device):
    x = torch.tensor([9.0, 2, 3, 5, 7, 9], device=device, requires_grad=True)
    offsets = torch.tensor([1, 1, 4, 5], device=device)
    assert segment_prod(x, offsets).tolist() == [1, 30, 7]
    assert segment_cumprod(x, offsets).tolist() == [1, 2, 6, 30, 7, 1]
    assert segment_cumprod(x, offsets, exclusive=True).tolist() == [1, 1, 2, 6, 1, 1]
    assert segment_cumprod(x, offsets, reverse=True).tolist() == [1, 30, 15, 5, 7, 1]
    (grad,) = torch.autograd.grad(segment_prod(x, offsets).sum(), x)
    assert grad.tolist() == [0, 15, 10, 6, 1, 0]


@pytest.mark.parametrize("shape", [(0,), (0, 3)])
def test_the_tangent_of_an_empty_product_is_zero(shape, device):
    x, offsets = torch.ones(shape, device=device), torch.zeros(3, dtype=torch.int64, device=device)
    for function in (lambda x: prod(x, 0), lambda x: segment_prod(x, offsets)):
        output, tangent = torch.func.jvp(function, (x,), (x,))
        assert (output == 1).all()
        assert (tangent == 0).all()


@pytest.mark.once
@pytest.mark.parametrize("function", [segment_prod, segment_cumprod])
@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0)])
def test_vmap_over_offsets(function, in_dims, device):
    x = torch.rand(2, 5, 3, device=device) if in_dims[0] == 0 else torch.rand(5, 3, device=device)
    offsets = torch.tensor([[0, 2, 5], [1, 4, 4]], device=device)
    gradient = torch.func.grad(lambda x, offsets: function(x, offsets).square().sum())
    expected = [gradient(*sample) for sample in zip(x.expand(2, 5, 3), offsets, strict=True)]
    assert torch.equal(torch.vmap(gradient, in_dims)(x, offsets), torch.stack(expected))


@pytest.mark.once
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compilers_are_told_the_true_strides(layout, device):
    x = layout(torch.rand(2, 3, 4, 5, device=device))
    for function in (cumprod, leave_one_out, prod):
        expected = function(x, 2).stride()
        with FakeTensorMode() as mode:
            assert function(mode.from_tensor(x), 2).stride() == expected


@pytest.mark.once
def test_the_offsets_and_their_number_stay_dynamic(device):
    torch.compiler.reset()
    compiled = torch.compile(segment_prod, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, offsets in [(9, [0, 2, 2, 9]), (12, [0, 1, 5, 6, 8, 11])]:
            x, offsets = torch.rand(rows, device=device), torch.tensor(offsets, device=device)
            assert torch.equal(compiled(x, offsets), segment_prod(x, offsets))


@pytest.mark.once
@pytest.mark.parametrize("function", [prod, cumprod, leave_one_out])
def test_a_dimension_that_the_compiler_makes_symbolic(function, device):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.rand(5, 4, 3, device=device)
    for dim in 2, -2, 0:
        assert torch.equal(compiled(x, dim), function(x, dim))


@pytest.mark.huge
@pytest.mark.kernels
def test_one_line_of_more_steps_than_32_bits_count(device):
    x = torch.ones(2**31 + 100, dtype=torch.bfloat16, device=device)
    x[5], x[2**31 + 5], x[-1] = 2, 3, -5
    offsets = torch.tensor([0, 9, 2**31 + 9, len(x)], device=device)
    assert prod(x) == -30
    assert segment_prod(x, offsets).tolist() == [2, 3, -5]
    assert cumprod(x, 0, reverse=True)[[0, 6, 2**31 + 6]].tolist() == [-30, -15, -5]
    assert leave_one_out(x, 0)[[0, 5, 2**31 + 5, -1]].tolist() == [-30, -15, -10, 6]
