"""Two processes with unequal shares of a batch train as one process does with torch's layers.

Each of the two runs this file as a script.
"""

import os
import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from nhwc_conv import SyncBatchNorm

STEPS = *((True, shares) for shares in [(5, 2), (1, 3), (0, 4), (1, 1), (0, 0)]), (False, (1, 0))
"""Whether each is in training, and the two processes' shares of its batch."""


class Network(nn.Module):
    def __init__(self, is_ours, momentum):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.is_ours = nn.Linear(3, 3), is_ours
        self.norm = nn.BatchNorm2d(3, momentum=momentum)
        nn.init.normal_(self.norm.weight)
        if is_ours:
            state, self.norm = (
                self.norm.state_dict(),
                SyncBatchNorm(3, momentum=momentum, activation="silu"),
            )
            self.norm.load_state_dict(state)
        self.double()

    def forward(self, x):
        y = self.first(x) + 1000
        if self.is_ours:
            return self.norm(y, x)
        return nn.functional.silu(self.norm(y.movedim(3, 1)).movedim(1, 3) + x)


def assert_trains_as_one(
    rank, wrap, momentum, steps=STEPS, is_reduced=False, is_checkpointed=False
):
    ours, stock = Network(True, momentum), Network(False, momentum)
    wrapped = wrap(ours)
    for mode, shares in steps:
        whole = torch.randn(sum(shares), 1, 1, 3, dtype=torch.float64, requires_grad=True)
        own = whole.detach().split(shares)[rank].requires_grad_()
        outputs = []
        for network, run, x in (ours, wrapped, own), (stock, stock, whole):
            network.train(mode).zero_grad()
            outputs.append(checkpoint(run, x, use_reentrant=False) if is_checkpointed else run(x))
            outputs[-1].sin().sum().backward()
        grads = [each.grad for each in ours.parameters()]
        for grad in grads:  # DDP has averaged them.
            grad.mul_(2) if is_reduced else dist.all_reduce(grad)
        torch.testing.assert_close(
            (outputs[0], own.grad, grads, ours.state_dict()),
            (
                outputs[1].split(shares)[rank],
                whole.grad.split(shares)[rank],
                [each.grad for each in stock.parameters()],
                stock.state_dict(),
            ),
        )


def assert_refusals(rank):
    norm = SyncBatchNorm(3)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        norm(torch.randn(rank, 1, 1, 3))
    assert torch.equal(norm.running_var, torch.ones(3))
    x = torch.randn(2, 1, 1, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(norm(x).sum(), x, create_graph=True)


def assert_a_group_of_one_keeps_to_itself(rank):
    group, x = [dist.new_group([each]) for each in range(2)][rank], torch.randn(2 + rank, 2, 2, 3)
    norm = SyncBatchNorm.from_torch(nn.SyncBatchNorm(3, process_group=group))
    expected = nn.BatchNorm2d(3)(x.movedim(3, 1).contiguous()).movedim(1, 3)
    torch.testing.assert_close(norm(x), expected)


def run_rank(file, rank):
    torch.set_num_threads(1)
    store, limit = dist.FileStore(file, 2), timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    assert_trains_as_one(rank, lambda network: network, None)
    assert_trains_as_one(rank, lambda network: network, 0.3, is_checkpointed=True)
    assert_trains_as_one(rank, nn.parallel.DistributedDataParallel, 0.3, is_reduced=True)
    assert_trains_as_one(rank, partial(torch.compile, backend="eager"), 0.3, STEPS[:1] * 2)
    assert_refusals(rank)
    assert_a_group_of_one_keeps_to_itself(rank)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.once
def test_two_processes_match_one(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, tmp_path / "store", str(rank)] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=os.environ | variables) for command in commands]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
