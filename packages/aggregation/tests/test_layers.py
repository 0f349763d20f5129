"""The layers take the originals' checkpoints, and compute what those do."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F

from aggregation import CARAFEPack, Involution, reference

pytestmark = pytest.mark.once

each_layer = pytest.mark.parametrize(
    "make",
    [lambda: Involution(32, 3, 2), lambda: CARAFEPack(32, 2, 3, 2, compressed_channels=4)],
    ids=["Involution", "CARAFEPack"],
)


def checkpoint(device, **shapes):
    return {key: torch.rand(shape).double().to(device) for key, shape in shapes.items()}


def assert_same_step(layer, state, definition, x):
    layer.to(x).eval().load_state_dict(state)
    found = []
    for function, tensors in (layer, dict(layer.named_parameters())), (definition, state):
        leaves = [x, *(tensors[key] for key, _ in layer.named_parameters())]
        for leaf in leaves:
            leaf.requires_grad_()
        output = function(x)
        found.append([output, *torch.autograd.grad(output.sin().sum(), leaves)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("stride", [1, 2])
def test_involution_loads_rednets_checkpoint(stride, device):
    norm = {f"conv1.bn.{key}": 8 for key in ("running_mean", "running_var", "weight", "bias")}
    convs = {"conv1.conv.weight": (8, 32, 1, 1), "conv2.conv.weight": (50, 8, 1, 1)}
    state = checkpoint(device, **convs, **norm, **{"conv2.conv.bias": 50})
    state["conv1.bn.num_batches_tracked"] = torch.tensor(3)

    def definition(x):
        hidden = F.conv2d(F.avg_pool2d(x, stride), state["conv1.conv.weight"])
        hidden = F.batch_norm(hidden, *(state[key] for key in norm)).relu()
        weight = F.conv2d(hidden, state["conv2.conv.weight"], state["conv2.conv.bias"])
        return reference.involution(x, weight.unflatten(1, (2, 5, 5)), stride, 2)

    x = torch.randn(2, 32, 6, 8).double().to(device)
    assert_same_step(Involution(32, 5, stride), state, definition, x)


def test_involution_strides_over_an_odd_map(device):
    assert Involution(16, 3, 2).to(device)(torch.randn(2, 16, 7, 7).to(device)).shape[2:] == (4, 4)


def test_carafe_pack_loads_mmcvs_checkpoint(device):
    shapes = {"channel_compressor": (4, 6, 1, 1), "content_encoder": (2 * 25 * 9, 4, 3, 3)}
    state = checkpoint(
        device,
        **{f"{name}.weight": shape for name, shape in shapes.items()},
        **{f"{name}.bias": shape[0] for name, shape in shapes.items()},
    )

    def definition(x):
        compressor, encoder = ((state[f"{name}.weight"], state[f"{name}.bias"]) for name in shapes)
        logits = F.pixel_shuffle(F.conv2d(F.conv2d(x, *compressor), *encoder, 1, 2, 2), 3)
        masks = logits.unflatten(1, (2, 25)).softmax(2).flatten(1, 2)
        return reference.carafe(x, masks, 5, 2, 3)

    layer = CARAFEPack(6, 3, up_group=2, encoder_dilation=2, compressed_channels=4)
    assert_same_step(layer, state, definition, torch.randn(2, 6, 4, 5).double().to(device))


def test_initial_distributions():
    involution, carafe = Involution(256, 7), CARAFEPack(256, 2)
    for conv, deviation in [
        (involution.conv1.conv, (2 / 64) ** 0.5),
        (involution.conv2.conv, (2 / (16 * 49)) ** 0.5),
        (carafe.channel_compressor, (2 / (256 + 64)) ** 0.5),
        (carafe.content_encoder, 0.001),
    ]:
        assert conv.weight.std().item() == pytest.approx(deviation, rel=0.03)
        assert conv.bias is None or not conv.bias.any()


@each_layer
def test_copies_and_compiles(make, device):
    layer, x = make().to(device).eval(), torch.randn(2, 32, 6, 6).to(device)
    with torch.device("meta"):
        loaded = make()
    loaded.to_empty(device=device).eval().load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for twin in loaded, compiled, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        torch.testing.assert_close(twin(x), layer(x))


@each_layer
def test_autocast_and_channels_last(make, device):
    layer = make().to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 32, 6, 6).to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        output = layer(x)
    assert output.dtype == torch.bfloat16
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert torch.dist(output.float(), layer(x)) < 4 * torch.finfo(output.dtype).eps * output.norm()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Involution(24, 3), "group_channels must divide the input's 24 channels"),
        (lambda: Involution(16, 4), "kernel_size must be odd"),
        (lambda: Involution(16, 3)(torch.zeros(16, 8, 8)), "input must have shape (N, C, H, W)"),
        (lambda: CARAFEPack(8, 2, encoder_dilation=0), "encoder_dilation must be from 1 to"),
        (lambda: CARAFEPack(8, 2, compressed_channels=0), "compressed_channels must be from 1 to"),
        (lambda: CARAFEPack(8, 0), "scale_factor must be from 1 to"),
        (lambda: CARAFEPack(8, 2, up_group=3), "up_group must divide the input's 8 channels"),
        (lambda: CARAFEPack(8, 2, encoder_kernel=2), "encoder_kernel must be odd"),
    ],
)
def test_bad_arguments(make, text):
    with pytest.raises(ValueError, match=re.escape(text)):
        make()
