"""What torch or Opacus get wrong or do wastefully, and convgrad must not."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import convgrad
from support.layouts import channels_last
from support.recorder import Recorder

ENGINES = ["auto", "native", "torch"]
MODES = ["reflect", "replicate", "circular"]

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def names(recorder):
    return [op.name().split("::")[1] for op, *_ in recorder.calls]


def with_gaps(*shape, device):
    """An input with which a layer is never handed to torch's node, whatever its routes."""
    return torch.randn(*shape[:-1], shape[-1] + 1, device=device)[..., :-1].requires_grad_()


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = function()
    assert output.requires_grad
    return [tensor.data_ptr() for tensor in saved]


@pytest.mark.parametrize("function", [convgrad.conv2d, convgrad.conv_transpose2d])
def test_a_frozen_weight_keeps_no_input_and_a_frozen_input_no_weight(function, engine, device):
    for trainable in (0, 1):
        tensors = [torch.randn(4, 4, 5, 5, device=device), torch.randn(4, 4, 3, 3, device=device)]
        tensors[trainable] = tensors[trainable].requires_grad_() * 1
        storage = weakref.ref(tensors[trainable].untyped_storage())
        output = function(*tensors, engine=engine)
        del tensors
        assert storage() is None
        output.sum().backward()


@pytest.mark.parametrize("kind", [convgrad.Conv2d, convgrad.ConvTranspose2d])
def test_one_gradient_computes_no_other(kind, engine, device):
    layer = kind(4, 4, 3, engine=engine, device=device)
    x = with_gaps(2, 4, 5, 5, device=device)
    for_input = "convolution" if layer.transposed else "grad_input"
    for tensor, op in [(layer.bias, "grad_bias"), (x, for_input), (layer.weight, "grad_weight")]:
        loss = layer(x).sum()
        with Recorder("convgrad") as recorder:
            torch.autograd.grad(loss, tensor)
        assert names(recorder) == [op]


def test_conv_backward_computes_what_it_needs(engine, device):
    x, w, dy = (torch.randn(2, 2, size, device=device) for size in (5, 3, 3))
    for index, op in enumerate(["grad_input", "grad_weight", "grad_bias"]):
        needs = [k == index for k in range(3)]
        with Recorder("convgrad") as recorder:
            grads = convgrad.conv_backward(dy, x, w, needs=needs, engine=engine)
        assert names(recorder) == [op]
        assert [grad is not None for grad in grads] == needs


@pytest.mark.parametrize("mode", MODES)
def test_padding_keeps_no_padded_copy(mode, engine, device):
    x = torch.randn(2, 4, 6, 6, device=device, requires_grad=True)
    layer = convgrad.Conv2d(4, 4, 3, padding=2, padding_mode=mode, engine=engine, device=device)
    assert saved_by(lambda: layer(x)) == [x.data_ptr(), layer.weight.data_ptr()]


def test_circular_padding_wraps_more_than_once(engine, device):
    x, w = torch.randn(2, 3, 10, 10).double(), torch.randn(3, 1, 31, 31).double()
    tensors = [tensor.to(device).requires_grad_() for tensor in (x, w)]
    actual = convgrad.conv2d(*tensors, None, 1, 15, 1, 3, padding_mode="circular", engine=engine)
    expected = F.conv2d(tensors[0].tile(5, 5)[..., 5:45, 5:45], tensors[1], groups=3)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, tensors, dy)),
        (expected, *torch.autograd.grad(expected, tensors, dy)),
    )


@pytest.mark.revalued
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dims", "channels", "groups"), [(1, 1, 1), (2, 8, 1), (2, 8, 8), (3, 5, 1)]
)
def test_4096_ones_sum_to_4096(dims, channels, groups, transposed, dtype, engine, device):
    ones = torch.ones(4096, channels, *[1] * dims, dtype=dtype, device=device)
    weight = ones.new_ones(channels, channels // groups, *[1] * dims)
    options = {"groups": groups, "transposed": transposed, "engine": engine}
    _, dw, db = convgrad.conv_backward(ones, ones, weight, **options)
    assert dw.unique().tolist() == db.unique().tolist() == [4096]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [(5, 6), (4, 5, 6)])
@pytest.mark.parametrize("groups", [1, 6])
def test_grad_input_follows_the_gradients_format(groups, size, transposed, engine, device):
    dy = torch.randn(2, 6, *size, device=device)
    w = torch.randn(6, 6 // groups, *[3] * len(size), device=device)
    options = {"padding": 1, "groups": groups, "transposed": transposed, "engine": engine}
    for gradient, weight in [(channels_last(dy), w), (dy, channels_last(w))]:
        assert (
            convgrad.grad_input(dy.shape, weight, gradient, **options).stride() == gradient.stride()
        )


def test_double_backward_is_the_same_three_kernels(engine, device):
    x = with_gaps(2, 12, 6, 6, device=device)
    w = torch.randn(12, 1, 3, 3, device=device, requires_grad=True)
    y = convgrad.conv2d(x, w, groups=12, engine=engine)
    dy = torch.randn_like(y, requires_grad=True)
    dx, dw = torch.autograd.grad(y, (x, w), dy, create_graph=True)
    with Recorder("convgrad") as recorder:
        torch.autograd.grad(dx.square().sum() + dw.square().sum(), (x, w, dy))
    assert sorted(names(recorder)) == ["convolution", "convolution", "grad_input", "grad_weight"]


@pytest.mark.parametrize("function", [convgrad.conv2d, convgrad.conv_transpose2d])
def test_vmap_of_grad_is_one_call_of_the_per_sample_kernel(function, engine, device):
    x, w, b = (torch.randn(shape, device=device) for shape in [(5, 4, 6, 6), (4, 2, 3, 3), (4,)])

    def loss(w, b, sample):
        return function(sample, w, b, groups=2, engine=engine).sin().sum()

    with Recorder("convgrad") as recorder:
        actual = vmap(grad(loss, (0, 1)), (None, None, 0))(w, b, x)
    (batch, weight, *_), (_, _, _, sets, *_), _ = (args for _, args, _ in recorder.calls)
    assert names(recorder)[1:] == ["grad_weight", "grad_bias"]
    assert (batch.shape, weight.shape, sets) == (x.shape, w.shape, len(x))
    each = [grad(loss, (0, 1))(w, b, sample) for sample in x]
    torch.testing.assert_close(actual, tuple(map(torch.stack, zip(*each, strict=True))))


def test_norms_never_hold_every_gradient(engine, device):
    x, dy = torch.randn(16, 40, 6, 6, device=device), torch.randn(16, 48, 4, 4, device=device)
    with Recorder("aten", kernels=True) as recorder:
        norms = convgrad.per_sample_grad_norm(x, (48, 40, 3, 3), dy, engine=engine)
    grads = convgrad.per_sample_grad_weight(x, (48, 40, 3, 3), dy, engine=engine)
    made = [t for *_, outputs in recorder.calls for t in outputs if torch.is_tensor(t)]
    assert all(tensor.numel() <= grads.numel() / 4 for tensor in made)
    torch.testing.assert_close(norms, grads.flatten(1).double().norm(dim=1).float())


@pytest.mark.revalued
@pytest.mark.parametrize("sets", [1, 2])
def test_the_bias_gradient_of_many_small_planes_is_summed_in_a_cascade(sets, engine):
    grad = torch.full((sets, 30000, 4, 2, 2), 0.37)
    actual = vmap(lambda grad: convgrad.grad_bias(grad, engine=engine))(grad)
    torch.testing.assert_close(actual.double(), grad.double().sum((1, 3, 4)), rtol=1e-5, atol=0)
