"""`fuse` on other people's models: they compute what they did, and their norms are folded."""

import copy
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from gradops_utils._torch_internals import tensors_in
from nhwc_conv import fuse
from nhwc_conv._fusion import backend

MODELS = runpy.run_path(str(Path(__file__).with_name("models.py")))["MODELS"]

pytestmark = pytest.mark.filterwarnings("ignore")


def built(name):
    """With norms that do something, and no branch that starts at zero."""
    model = MODELS[name][0]().double()
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.uniform_(-0.2, 0.2)
            module.running_var.uniform_(0.8, 1.6)
            if module.weight is not None:
                module.weight.data.uniform_(0.5, 1)
                module.bias.data.uniform_(-0.2, 0.2)
    return model


def step(model, inputs):
    """The outputs, the gradients and the buffers."""
    torch.manual_seed(1)
    outputs = tensors_in(model(*copy.deepcopy(inputs)))
    # Some outputs reach 1e8, where a sine would turn their last bit into a different gradient.
    scaled = (
        y / y.detach().abs().max().clamp(min=1) for y in outputs if y.requires_grad and y.numel()
    )
    loss = sum(each.sin().mean() for each in scaled)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return (
        outputs,
        torch.autograd.grad(loss, trained, materialize_grads=True),
        list(model.buffers()),
    )


def foldable(model, inputs):
    """The convolutions whose very output goes into a norm, by watching the stock model."""
    outputs, found = {}, set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda _, args, y, name=name: outputs.update({y: name}))
        elif getattr(module, "running_var", None) is not None:
            module.register_forward_pre_hook(lambda _, args: found.add(outputs.get(args[0])))
    model(*copy.deepcopy(inputs))
    return found - {None}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name, record_property):
    stock, inputs = built(name), MODELS[name][1]()
    fused = fuse(copy.deepcopy(stock))
    for training in True, False:
        actual, expected = (step(model.train(training), inputs) for model in (fused, stock))
        for ours, theirs in zip(actual, expected, strict=True):
            size = max(
                [t.abs().max().item() for t in theirs if t.is_floating_point() and t.numel()],
                default=0,
            )
            torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9 * size)
        assert [t.is_contiguous() for t in actual[0]] == [t.is_contiguous() for t in expected[0]]

    report, wanted = fused.fusion_report, foldable(stock, inputs)
    missed = {
        name: report.unfused.get(name)
        for name in wanted
        if "norm" not in report.fused.get(name, "")
    }
    record_property(
        "norms",
        (name, len(wanted) - len(missed), len(wanted), sorted(map(str, set(missed.values())))),
    )


def test_a_detector_settles_as_its_input_changes_size():
    model, traced = built("torchvision/mask_rcnn").eval(), []
    model.transform.min_size, model.transform.max_size = (192,), 400
    fused = fuse(model)
    for _ in range(30):
        scenes = [torch.rand(3, *torch.randint(100, 300, (2,))).double() for _ in range(2)]
        with (
            torch.no_grad(),
            mock.patch.object(backend, "find_chains", wraps=backend.find_chains) as spy,
        ):
            torch.testing.assert_close(fused(scenes), model(scenes))
        traced.append(spy.call_count)
        assert sum("norm" in chain for chain in fused.fusion_report.fused.values()) == 20
    assert not any(traced[-12:]), traced
