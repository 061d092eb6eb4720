"""The choice of a memory tier."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError
from prefect_hetero.dataset import partitions
from prefect_hetero.dataset.capacity import Memory, Tier, Workload, choose_for_all, choose_tier

GB = 10**9
# Of a GPU of 80 GB, its context takes some.
LARGE = Memory("gpu-0", host_limit=500 * GB, gpu=79.4 * GB)
CPU = Memory("gpu-0", host_limit=GB)


def features_of(size, **others):
    """Return the workload whose 50 float32 features take so many GB."""
    return Workload(size * GB / 200, 50, **others)


def tier_of(workload, memory, external=None):
    """Return the tier, or one beyond the last if there is none."""
    try:
        return choose_tier(workload, memory, external).tier
    except HeteroError:
        return Tier.EXTERNAL + 1


@pytest.mark.parametrize(
    ("workload", "memory", "tier", "on_disk"),
    [
        pytest.param(features_of(20), LARGE, Tier.GPU, False, id="ample-room"),
        pytest.param(features_of(30), LARGE, Tier.STREAMED, False, id="the-rows-would-crowd-it"),
        pytest.param(features_of(120), LARGE, Tier.STREAMED, False, id="120-GB-on-80"),
        pytest.param(features_of(130), LARGE, Tier.EXTERNAL, True, id="the-bins-do-not-fit"),
        pytest.param(features_of(100, outputs=5), LARGE, Tier.EXTERNAL, True, id="classes"),
        pytest.param(features_of(120, max_bin=1024), LARGE, Tier.EXTERNAL, True, id="more-bins"),
        pytest.param(
            features_of(20), replace(LARGE, gpu=30 * GB), Tier.STREAMED, False, id="in-use"
        ),
        pytest.param(
            features_of(20), replace(LARGE, rmm_cap=40 * GB), Tier.STREAMED, False, id="cap"
        ),
        pytest.param(
            features_of(5),
            replace(LARGE, rmm_cap=40 * GB, other_data=35 * GB),
            Tier.STREAMED,
            False,
        ),
        pytest.param(features_of(5), replace(LARGE, rows_on_host=True), Tier.STREAMED, False),
        pytest.param(features_of(100), replace(LARGE, host_limit=64 * GB), Tier.STREAMED, True),
        pytest.param(features_of(900), replace(LARGE, gpu=math.inf), Tier.GPU, False),
        pytest.param(features_of(0.2), CPU, Tier.HOST, False, id="cpu"),
        pytest.param(features_of(0.3), CPU, Tier.EXTERNAL, True, id="cpu-full"),
        pytest.param(features_of(900), replace(CPU, host_limit=0), Tier.HOST, False, id="no-limit"),
    ],
)
def test_the_tier(workload, memory, tier, on_disk):
    choice = choose_tier(workload, memory)
    assert (choice.tier, choice.on_disk) == (tier, on_disk)
    assert "gpu-0" in choice.reason


@pytest.mark.parametrize(
    ("workload", "memory", "external", "message"),
    [
        (features_of(130), LARGE, False, r"needs about 76\.6\d GiB .* GPU had 73\.95 GiB free"),
        (features_of(300), LARGE, None, "Add GPU workers"),
        (features_of(30, unbinned=1.5e8), LARGE, None, "Add GPU workers"),
        (features_of(130), replace(LARGE, host_limit=40 * GB), None, "on its host, but its memory"),
        (features_of(0.3), CPU, False, r"memory limit of 0\.93 GiB leaves 333\.79 MiB"),
    ],
)
def test_what_fits_nowhere_is_refused(workload, memory, external, message):
    with pytest.raises(HeteroError, match=message):
        choose_tier(workload, memory, external)


def test_the_fullest_worker_decides_for_all():
    small = replace(LARGE, worker="gpu-1", gpu=16 * GB)
    choice = choose_for_all([(features_of(20), LARGE), (features_of(20), small)], None)
    assert (choice.tier, choice.reason[:8]) == (Tier.STREAMED, "on gpu-1")


sizes = st.floats(1e6, 1e12)


@given(st.floats(1, 1e10), st.integers(1, 2000), st.integers(1, 20), sizes, sizes, sizes)
def test_more_rows_or_less_memory_never_give_a_faster_tier(rows, width, outputs, gpu, cap, host):
    workload, memory = Workload(rows, width, outputs), Memory("gpu-0", host, gpu, cap)
    tier = tier_of(workload, memory)
    assert tier_of(replace(workload, rows=2 * rows), memory) >= tier
    for less in ({"gpu": gpu / 2}, {"rmm_cap": cap / 2}, {"host_limit": host / 2}):
        assert tier_of(workload, replace(memory, **less)) >= tier
    assert (
        tier_of(workload, memory, external=False)
        != Tier.EXTERNAL
        <= tier_of(workload, memory, True)
    )
    if tier == Tier.GPU:
        assert workload.float32 < min(cap, gpu - workload.bins - workload.state)


@given(st.lists(st.integers(0, 9), min_size=1).map(sorted), st.integers(1, 20))
def test_batches_hold_each_row_once_and_each_query_whole(queries, batch_rows):
    partition = {"data": np.arange(len(queries)), "query": np.array(queries)}
    batches = partitions.batch_bounds(partition, batch_rows)
    assert np.concatenate([partition["data"][rows] for rows in batches]).tolist() == [
        *partition["data"]
    ]
    assert sum(len(set(queries[rows])) for rows in batches) == len(set(queries))
    assert all(
        len(queries[rows]) < batch_rows + queries.count(queries[rows][-1]) for rows in batches
    )
