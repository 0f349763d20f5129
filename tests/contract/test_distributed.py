"""Two processes with half a batch each train as one process does with all of it.

Each of the two runs this file as a script.
"""

import os
import runpy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.recorder import Recorder

RANKS, BATCH, STEPS = 2, 6, 3


def data_parallel(network):
    return torch.nn.parallel.DistributedDataParallel(network)


def sharded(network):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(network, mesh=dist.init_device_mesh("cpu", (RANKS,)))


def sharded_by_layer(network):
    """A layer's weights then lose their storage between its forward and backward passes."""
    for layer in network:
        sharded(layer)
    return sharded(network)


WRAPPERS = data_parallel, sharded, sharded_by_layer


def train(model, package, wrap=lambda network: network, share=slice(None)):
    """The gradients of each step, and the package's ops that further steps call."""
    torch.manual_seed(0)
    network = wrap(model.build().double())
    optimizer, gradients = torch.optim.SGD(network.parameters(), lr=0.1), []

    def step():
        optimizer.zero_grad()
        (network(model.batch(BATCH).double()[share]) - 1).square().mean().backward()

    for _ in range(STEPS):
        step()
        grads = [parameter.grad for parameter in network.parameters()]
        gradients.append([getattr(grad, "full_tensor", grad.clone)() for grad in grads])
        optimizer.step()
    # A dispatch mode turns `fuse` off, and without one some ops bypass the dispatcher.
    with Recorder(package) as recorder:
        step()
    with torch.profiler.profile() as profile:
        step()
    names = [op.name() for op, *_ in recorder.calls] + [event.name for event in profile.events()]
    # A wrapper may split a graph, and so move the ops that its guards call.
    return gradients, sorted(name for name in names if name.startswith(f"{package}::"))


def models_in(file):
    names = runpy.run_path(str(file))
    return names["MODELS"], names["OPS"][0].package


@pytest.mark.once
def test_two_processes_give_the_gradients_of_one(models_file, tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, models_file, tmp_path, str(k)] for k in range(RANKS)]
    ranks = [subprocess.Popen(command, env=os.environ | variables) for command in commands]
    assert [rank.wait() for rank in ranks] == [0] * RANKS

    models, package = models_in(models_file)
    for model in models:
        expected, expected_ops = train(model, package)
        assert expected_ops
        for wrap in WRAPPERS:
            for rank in range(RANKS):
                actual, ops = torch.load(tmp_path / f"{model}-{wrap.__name__}-{rank}.pt")
                torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-13)
                assert ops == expected_ops, f"{model} is not the same under {wrap.__name__}"


def run_rank(file, folder, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    limit = timedelta(minutes=3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=limit)
    models, package = models_in(file)
    for model in models:
        for wrap in WRAPPERS:
            results = train(model, package, wrap, slice(rank, None, RANKS))
            torch.save(results, folder / f"{model}-{wrap.__name__}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
