import pickle
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError, PlacementError
from prefect_hetero.placement.admission import Lease, TaskQueue, grant
from prefect_hetero.placement.pools import CPU_POOL, WorkerInfo, explain_no_worker
from prefect_hetero.placement.tags import need_of
from prefect_hetero.run_store.records import COPIES_PER_RUN, Run, WorkerLog

MAPPED = {"big": {"MEMORY": 64e9}, "pair": {"GPU": 2}}


@pytest.mark.parametrize(
    ("own", "ambient", "expected"),
    [
        pytest.param({"gpu", "nightly"}, (), {"GPU": 1}, id="other-tags-ignored"),
        pytest.param({"cpu"}, (), CPU_POOL, id="cpu"),
        pytest.param({"nightly", "dask-resourceful"}, (), None, id="no-placement-tag"),
        pytest.param({"nightly"}, {"gpu"}, {"GPU": 1}, id="ambient-tag"),
        pytest.param({"cpu"}, {"gpu"}, CPU_POOL, id="own-tag-wins"),
        pytest.param({"dask-resource:SSD=0.5"}, (), {"SSD": 0.5}, id="resource"),
        pytest.param({"gpu", "dask-resource:GPU=2"}, (), {"GPU": 2}, id="gpu-refined"),
        pytest.param({"gpu", "pair"}, (), {"GPU": 2}, id="gpu-refined-by-mapped"),
        pytest.param({"cpu", "big"}, (), {**CPU_POOL, "MEMORY": 64e9}, id="mapped"),
    ],
)
def test_tags_become_needs(own, ambient, expected):
    assert need_of(own, ambient, MAPPED) == expected


@pytest.mark.parametrize(
    ("tags", "complaint"),
    [
        ({"cpu", "gpu"}, "contradict"),
        ({"cpu", "pair"}, "contradict"),
        ({"dask-resource:SSD=1", "dask-resource:SSD=2"}, "different amounts"),
        *[
            ({f"dask-resource{rest}"}, "malformed")
            for rest in ("", ":", ":SSD", ":SSD=", ":=1", ":SSD=x", ":SSD=-1", ":SSD=0", ":SSD=nan")
        ],
        ({"dask-resource:SSD=1e999"}, "malformed"),
        ({"dask-resources:SSD=1"}, "malformed"),
        ({"dask-resource:A B=1"}, "malformed"),
    ],
)
def test_bad_tags_are_refused(tags, complaint):
    with pytest.raises(PlacementError, match=complaint):
        need_of(tags, (), MAPPED)


def test_refusal_gives_need_workers_and_command_even_after_pickling():
    workers = [WorkerInfo("tcp://a", "small", 1, 0, {"GPU": 1, "hetero-gpu": 1})]
    error = PlacementError(explain_no_worker("Task 'fit'", {"GPU": 2}, workers, "tcp://head:1", 5))
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, HeteroError)
    for part in (
        "GPU=2",
        "small (GPU=1)",
        "5 s",
        "`dask cuda worker tcp://head:1 --resources GPU=2`",
    ):
        assert part in str(copy)


@given(
    needs=st.lists(st.integers(1, 3), max_size=12),
    offers=st.lists(st.integers(0, 4), max_size=5),
)
def test_admission_overfills_no_worker_and_leaves_no_usable_room(needs, offers):
    free = {f"w{i}": {"GPU": amount} for i, amount in enumerate(offers)}
    queue = TaskQueue()
    for i, n in enumerate(needs):
        queue.add(str(i), {"GPU": n}, priority=(i,))
    admitted = queue.admit(free, closed={"w0"})
    used = Counter()
    for key, worker in admitted.items():
        used[worker] += needs[int(key)]
    left = [offer["GPU"] - used[worker] for worker, offer in free.items() if worker != "w0"]
    assert "w0" not in used
    assert all(room >= 0 for room in left)
    assert all(n > max(left, default=0) for i, n in enumerate(needs) if str(i) not in admitted)


def test_the_queue_goes_by_priority_and_forgets_what_has_left_it():
    queue = TaskQueue()
    for priority, key in enumerate("abcde"):
        queue.add(key, {"GPU": 2 if key == "c" else 1}, priority=(priority,))
    queue.discard("a")
    queue.add("b", {"GPU": 1}, priority=(9,))
    queue.add("f", {"SSD": 1}, priority=(9,))
    queue.discard("f")
    assert queue.needs() == [{"GPU": 1}, {"GPU": 2}]
    order = [list(queue.admit({"w": {"GPU": free}}, closed=())) for free in (1, 3, 3, 3)]
    assert order == [["d"], ["c", "e"], ["b"], []]


@given(most=st.none() | st.integers(1, 5), busy=st.sets(st.sampled_from("abcd")))
def test_a_lease_gets_all_its_workers_or_none(most, busy):
    granted = grant(Lease("run", (), {}, most, prefer=("d",)), list("abcd"), busy)
    wanted = min(most or 4, 4)
    assert len(granted) == (wanted if 4 - len(busy) >= wanted else 0)
    assert busy.isdisjoint(granted)
    assert not granted or ("d" in granted) == ("d" not in busy)


def test_the_schedulers_records_stay_bounded():
    log = WorkerLog("w", "cpu")
    for second in range(20_000):
        log.add(second, second + 0.5)
    assert len(log.spans) <= 500
    assert (log.spans[0][0], log.spans[-1][1]) == (0, 19_999.5)

    run, copy = Run(), bytes(COPIES_PER_RUN // 2)
    for task in "abc":
        run.finish(task, copy)
    assert [bool(run.attempts[task].copy) for task in "abc"] == [True, True, False]
    run.forget("a")
    assert run.copied == len(copy)
