"""The cache of plans, on its own."""

import numpy as np
import pytest
import torch

from gradops_utils import Plan, plans

pytestmark = pytest.mark.once


@pytest.fixture
def planner():
    return plans.cached(lambda tensors, *options: Plan(*options))


def test_options_are_told_apart_by_type_and_value(planner):
    x = (torch.ones(2),)
    options = [2, 2.0, (2,), (2.0,), [2], 1, True, "1", None, torch.float32, torch.Size([2, 1])]
    made = [planner(x, each) for each in options]
    assert len(set(made)) == len(options)
    assert [planner(x, each) for each in options] == made


def test_an_option_that_could_change_is_not_cached(planner):
    x = (torch.ones(2),)
    for option in torch.tensor(2), np.int64(2), object():
        assert planner(x, option) is not planner(x, option)


def test_a_list_that_changes_gets_a_new_plan(planner):
    x, stride = (torch.ones(2),), [1, 1]
    before = planner(x, stride)
    stride[0] = 2
    assert planner(x, stride) is not before


def test_only_plain_eager_calls_are_direct(planner):
    assert planner((torch.ones(2), None)).is_direct
    for tensor in torch.ones(2, device="meta"), torch.ones(2).to_sparse(), [1.0]:
        assert not planner((tensor,)).is_direct
    with torch.inference_mode():
        assert planner((torch.ones(2),)).is_direct


def test_ever_changing_shapes_keep_the_cache_bounded(planner):
    for size in range(3 * plans._MOST_PLANS):
        planner((torch.empty(size, 0),))
    assert 0 < len(plans._caches[planner]) <= plans._MOST_PLANS
