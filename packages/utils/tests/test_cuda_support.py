"""Which builds serve which torch and GPU."""

import pytest

from gradops_utils._cuda_support import how_to_get_cuda, why_no_cuda, why_not_this_gpu

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("built_with", "torch_has", "reason"),
    [
        ("13.0", "13.2", None),
        ("", "13.0", "it was built without CUDA"),
        ("13.0", None, "this torch was built without CUDA"),
        ("13.0", "12.8", "it was built with CUDA 13.0, and torch with CUDA 12.8"),
    ],
)
def test_cuda_must_match_in_its_major_version(built_with, torch_has, reason):
    assert why_no_cuda(built_with, torch_has) == reason


def test_the_remedy_names_the_wheel_for_this_torch():
    assert "+cu12 wheel" in how_to_get_cuda("12.8")
    assert "a CUDA build of torch" in how_to_get_cuda(None)


@pytest.mark.parametrize(
    ("arch", "runs_on", "not_on"),
    [
        ("sm_80", [(8, 0), (8, 9)], [(7, 5), (8, 7), (9, 0)]),
        ("sm_86", [(8, 6), (8, 9)], [(8, 0), (8, 7)]),
        ("sm_87", [(8, 7)], [(8, 9)]),
        ("compute_80", [(8, 7)], [(7, 5)]),
        ("sm_120", [(12, 0), (12, 1)], [(10, 0), (1, 20)]),
        ("compute_90", [(9, 0), (10, 3), (12, 0)], [(8, 9)]),
        ("sm_100a", [(10, 0)], [(10, 3)]),
        ("compute_100f", [(10, 0), (10, 3)], [(12, 0)]),
    ],
)
def test_code_runs_within_its_generation_and_ptx_on_all_later(arch, runs_on, not_on):
    assert not any(why_not_this_gpu([arch], "13.0", capability) for capability in runs_on)
    for major, minor in not_on:
        assert f"TORCH_CUDA_ARCH_LIST={major}.{minor}" in why_not_this_gpu(
            [arch], "13.0", (major, minor)
        )


def test_a_jetson_runs_its_generations_code_from_cuda_13_2_on():
    assert why_not_this_gpu(["sm_80", "sm_86"], "13.1", (8, 7))
    assert not why_not_this_gpu(["sm_80"], "13.2", (8, 7))
