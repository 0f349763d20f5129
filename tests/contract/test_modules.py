"""An op's module behaves like one of torch's."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.once, pytest.mark.samples("typical")]


def build(call):
    return call.module()


def reloaded(call):
    module = build(call)
    module.load_state_dict(build(call).state_dict())
    return module


def from_meta(call):
    with torch.device("meta"):
        module = build(call)
    return module.to_empty(device="cpu")


@pytest.mark.ops(where=lambda op: op.module)
@pytest.mark.parametrize(
    "make",
    [
        build,
        reloaded,
        from_meta,
        pytest.param(lambda call: copy.deepcopy(build(call)), id="deepcopy"),
        pytest.param(lambda call: pickle.loads(pickle.dumps(build(call))), id="pickle"),
    ],
)
def test_the_module_is_its_function(call, make, device):
    inputs = call.inputs(device, torch.float64)
    assert torch.equal(make(call).to(device, torch.float64)(*inputs), call(*inputs))


def test_meta_tensors(call):
    inputs = [tensor.requires_grad_() for tensor in call.inputs("meta")]
    output = build(call).to("meta")(*inputs)
    output.sum().backward()
    assert output.shape == call.grad_output().shape
    assert all(tensor.grad.shape == tensor.shape for tensor in inputs)


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer = build(call)
        self.tensors = torch.nn.ParameterList(call.inputs())

    def forward(self, scale):
        return self.layer(*(tensor * scale for tensor in self.tensors)).square().sum()


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_distributed_data_parallel(call):
    plain = Model(call)
    wrapped = DistributedDataParallel(copy.deepcopy(plain))
    for scale in (1.0, 2.0):
        plain(scale).backward()
        wrapped(scale).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (wrapped, plain)))
