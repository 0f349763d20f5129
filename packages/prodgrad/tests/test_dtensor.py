"""On DTensors, each function gives the values and gradients of a single process."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import prodgrad

OFFSETS = torch.tensor([0, 2, 2, 4])
FUNCTIONS = [
    prodgrad.prod,
    lambda x: prodgrad.prod(x, 0),
    lambda x: prodgrad.prod(x, (0, 2), True),
    lambda x: prodgrad.cumprod(x, 1),
    lambda x: prodgrad.cumprod(x, 0, exclusive=True, reverse=True),
    lambda x: prodgrad.leave_one_out(x, -1),
    lambda x: prodgrad.prod_backward(prodgrad.prod(x, 0), x, 0),
    lambda x: prodgrad.segment_prod(x, OFFSETS),
    lambda x: prodgrad.segment_cumprod(x, OFFSETS),
]


def compare(rank, store):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = torch.randn(5, 3, 4)
    whole[:, 0, 0] = torch.tensor([1e30, 1e30, 0, 1e-30, 1e-30])
    whole.requires_grad_()
    for placement in Replicate(), Shard(0), Shard(1), Shard(2):
        x = distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()
        for function in FUNCTIONS:
            actual, expected = function(x).full_tensor(), function(whole)
            (grad,) = torch.autograd.grad(actual.sum(), x)
            torch.testing.assert_close(
                (actual, grad.full_tensor()),
                (expected, *torch.autograd.grad(expected.sum(), whole)),
                equal_nan=True,
            )

    x, whole = x.detach(), whole.detach()
    assert prodgrad.prod(x, 0).placements == torch.prod(x, 0).placements == (Shard(1),)
    out = torch.empty_like(x)
    assert prodgrad.cumprod(x, 1, out=out) is out
    torch.testing.assert_close(out.full_tensor(), prodgrad.cumprod(whole, 1))
    halves = DTensor.from_local(whole / 2, mesh, [Partial()])
    torch.testing.assert_close(prodgrad.prod(halves, 0).full_tensor(), prodgrad.prod(whole, 0))
    compiled = torch.compile(prodgrad.prod, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, 0).full_tensor(), prodgrad.prod(whole, 0))
    dist.destroy_process_group()


@pytest.mark.once
@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_two_ranks(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, rank, tmp_path / "store"] for rank in "01"]
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    compare(int(sys.argv[1]), sys.argv[2])
