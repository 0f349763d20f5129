"""The shim runs right kernels rightly, and catches wrong ones."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.once

HERE = Path(__file__).parent
ORDERS = ["ascending", "descending"]


class LaunchError(Exception):
    pass


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    build = tmp_path_factory.mktemp("probes")
    subprocess.run(["cmake", "-G", "Ninja", "-S", HERE, "-B", build], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    library = ctypes.CDLL(str(build / "libprobes.so"))
    library.run_probe.restype = ctypes.c_char_p
    return library


@pytest.fixture
def run(library, monkeypatch):
    def run(name, data, grid=(1, 1, 1), block=(64, 1, 1), shared=256, order="ascending"):
        monkeypatch.setenv("CUDA_HOST_ORDER", order)
        shape = (ctypes.c_uint * 7)(*grid, *block, shared)
        if error := library.run_probe(name.encode(), shape, ctypes.c_void_p(data.data_ptr())):
            raise LaunchError(error.decode())
        return data

    return run


def ramp():
    return torch.arange(1.0, 65.0)


SHIFTED = (ramp() - 1).clamp(min=1)


@pytest.mark.parametrize("order", ORDERS)
def test_a_barrier_orders_shared_memory(run, order):
    assert torch.equal(run("shift", ramp(), order=order), SHIFTED)


def test_a_missing_barrier_before_a_read_is_caught_in_one_order(run):
    assert torch.equal(run("shift_without_barrier", ramp(), order="ascending"), SHIFTED)
    assert run("shift_without_barrier", ramp(), order="descending")[1:].isnan().all()


def test_a_missing_barrier_before_a_write_is_caught_in_the_other(run):
    assert torch.equal(run("shift_then_clear", ramp(), order="descending"), SHIFTED)
    assert (run("shift_then_clear", ramp(), order="ascending")[1:] == 0).all()


@pytest.mark.parametrize("order", ORDERS)
def test_unwritten_shared_memory_reads_as_nan_in_every_block(run, order):
    data = run("read_unwritten", torch.zeros(3), grid=(3, 1, 1), order=order)
    assert data[0] == 1
    assert data[1:].isnan().all()


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"grid": (2**31, 1, 1)}, "gridDim.x is 2147483648"),
        ({"grid": (1, 65536, 1)}, "gridDim.y is 65536"),
        ({"grid": (1, 1, 65536)}, "gridDim.z is 65536"),
        ({"grid": (0, 1, 1)}, "gridDim.x is 0"),
        ({"block": (1025, 1, 1)}, "threads in a block is 1025"),
        ({"block": (32, 33, 1)}, "threads in a block is 1056"),
        ({"block": (1, 1, 65)}, "blockDim.z is 65"),
        ({"shared": 48 * 1024 + 1}, "shared bytes is 49153"),
    ],
)
def test_an_oversized_launch_is_refused(run, launch, message):
    data = torch.zeros(64)
    with pytest.raises(LaunchError, match=message):
        run("count_visits", data, **launch)
    assert not data.any()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("grid", "block"),
    [((2, 3, 4), (5, 3, 7)), ((1, 65535, 1), (1, 1, 1)), ((1, 1, 1), (16, 1, 64))],
)
def test_a_legal_launch_runs_each_thread_once(run, grid, block, order):
    data = torch.zeros(*grid, *block)
    assert (run("count_visits", data, grid, block, shared=48 * 1024, order=order) == 1).all()


def test_a_grid_can_be_cut(run, monkeypatch):
    monkeypatch.setenv("CUDA_HOST_MOST_BLOCKS", "2")
    visits = run("count_visits", torch.zeros(3, 64), grid=(3, 1, 1))
    assert visits.sum(1).tolist() == [64, 64, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("overrun_shared", "past the end of shared memory"),
        ("divergent_barrier", "__syncthreads is not reached by every thread"),
        ("divergent_shuffle", "shuffle is not reached by every lane"),
    ],
)
def test_a_fault_fails_its_launch_and_no_other(run, name, message):
    with pytest.raises(LaunchError, match=message):
        run(name, ramp())
    assert torch.equal(run("shift", ramp()), SHIFTED)


def test_a_vector_load_must_be_aligned(run):
    assert run("load_float4", ramp()[4:], block=(1, 1, 1))[0] == 5 + 6 + 7 + 8
    with pytest.raises(LaunchError, match="misaligned"):
        run("load_float4", ramp()[2:], block=(1, 1, 1))


@pytest.mark.parametrize("order", ORDERS)
def test_shuffles(run, order):
    assert run("warp_sum", ramp(), order=order).tolist() == [528] * 32 + [1552] * 32
    expected = [
        (k - 2 if k % 8 >= 2 else k) * 10000 + (k + 3 if k % 8 < 5 else k) * 100 + k // 8 * 8 + 5
        for k in range(64)
    ]
    assert run("segment_shuffles", ramp(), order=order).tolist() == expected


def test_a_failed_assert_fails_the_launch(run):
    run("assert_small", ramp())
    with pytest.raises(LaunchError, match=r"device-side assert triggered: .*too large"):
        run("assert_small", 2 * ramp())


def test_a_static_shared_array_does_not_compile():
    source = "#include <cuda_runtime.h>\n__global__ void f() { __shared__ float tile[32]; }"
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-fsyntax-only",
        f"-I{HERE / 'include'}",
        "-xc++",
        "-",
    ]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "weak" in result.stderr
