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
# Each has the shapes of its tensors. Some of those are broadcast, and so have summed gradients.
OF_SEVERAL = [
    (lambda a, b: prodgrad.linear_scan(a, b, 1), (5, 3, 4), (5, 3, 4)),
    (lambda a, b, h: prodgrad.linear_scan(a, b, 1, initial=h), (4,), (5, 3, 4), (5, 4)),
    (lambda a, b, h: prodgrad.linear_scan(a, b, -1, initial=h), (5, 1, 4), (3, 1), (3,)),
    (lambda b, h: prodgrad.linear_scan(0.5, b, 0, initial=h, reverse=True), (5, 1, 4), (4,)),
    (lambda a, b, h: prodgrad.linear_scan(a, b, 1, initial=h), (), (5, 3), ()),
    (
        lambda a, b, h: prodgrad.segment_linear_scan(a, b, OFFSETS, initial=h),
        (5, 1),
        (5, 3),
        (3, 3),
    ),
    (prodgrad.composite, (5, 3, 4, 2), (5, 3, 4)),
    (prodgrad.composite_densities, (5, 3, 4, 2), (5, 3, 4), (3, 1)),
    (prodgrad.composite_densities, (5, 3, 2), (5, 3), ()),
    (lambda *tensors: prodgrad.composite(*tensors, OFFSETS), (5, 3), (5,)),
]


def compare_scans_and_rays(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def results(function, tensors, gather):
        outputs = function(*tensors)
        outputs = [*map(gather, outputs if isinstance(outputs, tuple) else [outputs])]
        grads = torch.autograd.grad(sum(each.square().sum() for each in outputs), tensors)
        return [*outputs, *map(gather, grads)]

    def spread(tensor, dim):
        placement = Shard(dim) if 0 <= dim < tensor.dim() else Replicate()
        return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()

    for function, *shapes in OF_SEVERAL:
        whole = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        expected = results(function, whole, torch.clone)
        for dims in (0, 0, 0), (1, 1, 1), (2, 2, 0), (0, -1, 1), (-1, -1, 0), (-1, -1, -1):
            tensors = [spread(*pair) for pair in zip(whole, dims, strict=False)]
            actual = results(function, tensors, lambda each: each.full_tensor())
            torch.testing.assert_close(actual, expected)

    x = spread(torch.rand(5, 3, 4), 0)
    assert prodgrad.linear_scan(x, x, 1).placements == (Shard(0),)
    assert {each.placements for each in prodgrad.composite(x, x[..., 0])} == {(Shard(0),)}
    with pytest.raises(TypeError, match="gates must be a DTensor"):
        prodgrad.linear_scan(torch.rand(4), x, 1)
    compiled = torch.compile(prodgrad.linear_scan, fullgraph=True, backend="aot_eager")
    expected = prodgrad.linear_scan(0.5, x.full_tensor(), 1)
    torch.testing.assert_close(compiled(0.5, x, 1).full_tensor(), expected)
    indices = distribute_tensor(torch.tensor([0, 0, 2, 2, 2]), mesh, [Shard(0)])
    offsets = prodgrad.offsets_from_indices(indices, 3)
    assert offsets.full_tensor().tolist() == [0, 2, 2, 5]
    assert prodgrad.segment_linear_scan(1, torch.ones(5), offsets).tolist() == [1, 2, 1, 2, 3]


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
    compare_scans_and_rays(mesh)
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
