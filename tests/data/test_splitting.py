"""A split holds the same rows in any layout, and when its partitions are computed again."""

import decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import futures_of, get_worker, wait
from prefect import flow

from prefect_hetero import HeteroError, split_data
from prefect_hetero.data import split_at_random
from prefect_hetero.data.hashing import hash_rows
from tests.failures.helpers import assert_clean, die, first_time
from tests.support import wait_until

REPEATING = pd.DataFrame({"key": np.arange(400) % 10, "zero": 0})
SOME_KEYS = pd.DataFrame({"key": [0, 1, 2], "count": [5, 6, 7]})


def halves_of(frame, **options):
    with dask.config.set(scheduler="sync"):
        return [half.compute() for half in split_data.fn(frame, **options)]


@pytest.mark.parametrize(
    ("step", "keeps_index"),
    [
        pytest.param(lambda f: f.assign(total=f.zero.cumsum()), True, id="cumsum"),
        pytest.param(lambda f: f.assign(last=f.key.shift(1)), True, id="shift"),
        pytest.param(lambda f: f.assign(key=f.key - f.key.mean()), True, id="mean"),
        pytest.param(lambda f: f.shuffle("key", shuffle_method="tasks"), True, id="shuffle"),
        pytest.param(lambda f: f.shuffle("key", shuffle_method="tasks")[["zero"]], False, id="one"),
        pytest.param(
            lambda f: f.sort_values("key", shuffle_method="tasks").merge(SOME_KEYS, how="left"),
            False,
            id="integers-in-some-partitions",
        ),
    ],
)
def test_rows_that_repeat_are_split_alike_in_any_partitions(step, keeps_index, monkeypatch):
    monkeypatch.setattr(split_at_random, "_ROWS_PER_BUCKET", 150)
    found = []
    for partitions in (1, 4, 40):
        with dask.config.set(scheduler="sync"):
            train, test = halves_of(step(dd.from_pandas(REPEATING, npartitions=partitions)))
        assert len(train) + len(test) == 400
        rows = test.reset_index(drop=not keeps_index).astype(float).fillna(-1)
        found.append(sorted(rows.to_numpy().tolist()))
    assert found[0] == found[1] == found[2]
    assert len(found[0]) == pytest.approx(80, abs=25)


def test_a_split_keeps_the_divisions_and_takes_empty_partitions():
    frame = dd.from_pandas(REPEATING.assign(n=range(400)), npartitions=4)
    for each in (frame[frame.n < 150], frame[frame.n.cumsum() < 0]):
        for group in (None, "key"):
            with dask.config.set(scheduler="sync"):
                train, test = split_data.fn(each, group=group)
                assert train.divisions == test.divisions == frame.divisions
                assert len(train) + len(test) == len(each)


class Plain:
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1.5, 2.5, None],
        lambda: [2**60, 2**60 + 1, 0],
        lambda: [2.0**30, 2.0**30 + 1, np.inf],
        lambda: pd.array([2**63 + 1, 2**63 + 2, None], "UInt64"),
        lambda: pd.array([True, False, None], "boolean"),
        lambda: ["a", "b", None],
        lambda: ["a", 1, b"a"],
        lambda: pd.Categorical(["a", "b", None]),
        lambda: pd.to_datetime([1, 2, None], utc=True),
        lambda: pd.array([1, 2, None], pd.ArrowDtype(pa.timestamp("s"))),
        lambda: pd.array([[1], [1, 2], None], pd.ArrowDtype(pa.list_(pa.int8()))),
        lambda: [decimal.Decimal(1), decimal.Decimal(2), None],
        lambda: [np.zeros(2000), np.arange(2000) == 1000, None],
        lambda: [{"a": [1]}, {"a": {2, 3}}, Plain()],
    ],
)
def test_rows_of_any_type_are_told_apart_and_recognised(make):
    first, second = (pd.DataFrame({"x": make()}) for _ in range(2))
    assert len(set(hash_rows(first))) == 3
    assert list(hash_rows(first)) == list(hash_rows(second[::-1]))[::-1]
    assert list(hash_rows(first)) == [hash_rows(second[n : n + 1])[0] for n in range(3)]


def test_halves_that_are_computed_again_have_the_same_rows_or_fail(start_cluster):
    cluster = start_cluster(cpu=2, gpu=0)
    rows = pd.DataFrame({"n": range(600), "query": np.arange(600) % 50, "x": np.arange(600) / 7})

    def mapped(step):
        return lambda frame: frame.map_partitions(step, meta=step(rows[:0]))

    def summed(part):
        sums = part.sample(frac=1).groupby("query").x.transform(lambda x: sum(x.tolist()))
        return part.assign(x=sums)

    reordered = mapped(lambda part: part.sample(frac=1))
    same_rows = {
        "reordered": reordered,
        "shuffled": lambda frame: reordered(frame.shuffle("query")),
        "persisted": lambda frame: reordered(frame.shuffle("query")).persist(),
        "merged": lambda frame: reordered(frame).merge(frame[["n"]], on="n", broadcast=False),
        "summed": lambda frame: mapped(summed)(frame.shuffle("query")),
    }
    other_rows = {
        "sampled": mapped(lambda part: part.sample(frac=0.5)),
        "noisy": mapped(lambda part: part.assign(x=np.random.default_rng().random(len(part)))),
    }
    other_rows["noisy, shuffled"] = lambda frame: other_rows["noisy"](frame).shuffle("query")

    def ids(halves):
        return [sorted(half.n.compute()) for half in halves]

    @flow(task_runner=cluster.runner())
    def run():
        frame = dd.from_pandas(rows, npartitions=3)
        split_data.submit(frame).wait()
        frames = {name: step(frame) for name, step in (same_rows | other_rows).items()}
        splits = {
            (name, group): split_data.submit(given, group=group).result()
            for name, given in frames.items()
            for group in (None, "query")
        }
        splits |= {
            (name, role): split_data.submit(frames[name], **{role: "query"}).result()
            for name in ("reordered", "merged", "noisy")
            for role in ("time", "stratify")
        }
        before = {case: ids(halves) for case, halves in splits.items()}
        wait(futures_of(list(splits.values())))
        for name in ("cpu-0", "cpu-1"):
            cluster.kill(name)
        wait_until(lambda: not cluster.workers(), "the workers to be gone")
        cluster.add_worker("cpu-2")
        for (name, how), halves in splits.items():
            train, test = before[name, how]
            assert len({*train, *test}) == len(train + test) == (300 if name == "sampled" else 600)
            if name in same_rows:
                assert ids(halves) == [train, test], (name, how)
                continue
            for half in halves:
                with pytest.raises(HeteroError, match="before `split_data` is not deterministic"):
                    half.compute()

    run()
    assert_clean(cluster)


def test_a_worker_lost_in_a_random_shuffle_cannot_mix_two_draws(start_cluster, tmp_path):
    cluster = start_cluster(cpu=3, gpu=0)
    rows = pd.DataFrame({"n": range(600), "draw": 0.0})

    def split_with_a_loss(seed):
        def draw(part):
            return part.assign(draw=np.random.default_rng(seed).random(len(part)))

        def lose_a_worker(part):
            runs_the_split = get_worker().state.long_running
            if not runs_the_split and first_time(tmp_path / str(seed)):
                die()
            return part

        frame = dd.from_pandas(rows, npartitions=6).map_partitions(draw, meta=rows).shuffle("draw")
        return split_data.submit(frame.map_partitions(lose_a_worker, meta=rows)).result()

    @flow(task_runner=cluster.runner())
    def run():
        assert sorted(dd.concat(list(split_with_a_loss(seed=1))).n.compute()) == list(rows.n)
        with pytest.raises(HeteroError, match="is not deterministic"):
            split_with_a_loss(seed=None)

    run()
    assert len(cluster.workers()) == 1
