"""Which fold a row is in: decided by the rows and the seed alone, and checked before training."""

from collections import Counter
from itertools import pairwise

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit

from prefect_hetero import HeteroError
from prefect_hetero.dataset import partitions
from prefect_hetero.dataset.folds import Division, Folds, sorted_keys, with_folds
from prefect_hetero.dataset.partitions import Statistics
from prefect_hetero.dataset.pipeline import pack_for_workers
from prefect_hetero.inference.cross_validation.checks import check_classes
from prefect_hetero.models.columns import Columns

START = pd.Timestamp("2026-03-01").as_unit("ns")


def table(count=120, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "n": np.arange(count),
            "city": rng.choice(["Oslo", "Rome", "Lima", None], count),
            "y": rng.permutation(np.arange(count) % 17).clip(max=2),
            "user": rng.integers(0, 14, count) + 2**60,
            "at": START + pd.to_timedelta(rng.integers(0, 40, count), "ns"),
        }
    )


def divided(frames, folds, workers=1, features=("n", "city")):
    """Pack and scatter the frames as a cluster does. Return each row's first feature and fold."""
    coded = frozenset({"city"}) & set(features)
    columns = Columns(features, "y", coded=coded, fold_group=folds.group, fold_time=folds.time)
    packed = [pack_for_workers(frame, columns, workers) for frame in frames]
    total = Statistics.combine([each["statistics"] for each in packed])
    held = []
    for worker in range(workers):
        own = [partitions.slice_for_worker(p, n, worker, workers) for n, p in enumerate(packed)]
        for start in range(0, len(own), 2):
            joined = partitions.join(own[start : start + 2], on_gpu=False)
            if len(joined["data"]):
                held.append(partitions.reencode(joined, range(len(features)), total.levels))
    division = Division.of(folds, total)
    with dask.config.set(scheduler="sync"):
        keys = [dask.delayed(sorted_keys(each, division), traverse=False) for each in held]
        chosen = dask.compute(*division.choose(keys))
    done = [with_folds(each, division, own) for each, own in zip(held, chosen, strict=True)]
    index = np.concatenate([each["data"][:, 0] for each in done]).astype(int)
    return pd.Series(np.concatenate([each["fold"] for each in done]), index).sort_index()


def cut(frame, edges):
    edges = [0, *sorted(edges), len(frame)]
    return [frame.iloc[start:stop] for start, stop in pairwise(edges)]


KINDS = [{}, {"stratify": True}, {"group": "user"}, {"time": "at"}]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@settings(max_examples=12)
@given(
    count=st.integers(2, 7),
    seed=st.integers(-5, 2**70),
    order=st.integers(0, 1000),
    edges=st.lists(st.integers(0, 120), max_size=4),
    workers=st.integers(1, 3),
)
def test_folds_do_not_depend_on_order_partitions_or_workers(
    kind, count, seed, order, edges, workers
):
    rows, folds = table(seed=order), Folds(count, seed, **kind)
    found = divided(cut(rows.sample(frac=1, random_state=order), edges), folds, workers)
    assert found.to_dict() == divided([rows], folds).to_dict()
    assert set(found) - {-1} == set(range(count))
    if "group" in kind:
        assert (found.groupby(rows.user).nunique() == 1).all()
        assert np.ptp(rows.user.groupby(found).nunique()) <= 1
    elif "time" in kind:
        periods = rows["at"].groupby(found).agg(["min", "max"])
        assert list(periods.index) == list(range(-1, count))
        assert (periods["max"].to_numpy()[:-1] < periods["min"].to_numpy()[1:]).all()
    else:
        assert np.ptp(found.value_counts()) <= 1
    if "stratify" in kind:
        assert np.ptp(pd.crosstab(found, rows.y).to_numpy(), axis=0).max() <= 1


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_another_seed_gives_other_folds(kind):
    first, second = (divided([table(600)], Folds(4, seed, **kind)) for seed in (0, 1))
    assert (pd.crosstab(first, second) > 0).sum().sum() > 6


def test_equal_rows_are_spread_over_the_folds_as_by_a_shuffle():
    rows = pd.DataFrame({"n": np.arange(1000) % 2, "y": 0})
    whole = divided([rows], Folds(5), features=("n",))
    parts = divided(cut(rows[::-1], [1, 333, 800]), Folds(5), 2, features=("n",))
    assert Counter(whole.items()) == Counter(parts.items())
    assert set(whole.value_counts()) == {200}
    ones = whole[1].value_counts()
    assert 75 < ones.min() < ones.max() < 125


@pytest.mark.parametrize("count", [2, 5, 9])
def test_distinct_times_are_cut_as_scikit_learn_cuts_them(count):
    rows = table(103).assign(at=START + pd.to_timedelta(np.arange(103), "ns"))
    folds = Folds(count, time="at")
    found = divided(cut(rows[::-1], [40]), folds, 2).to_numpy()
    for number, (train, test) in enumerate(TimeSeriesSplit(count).split(rows)):
        assert list(np.flatnonzero(folds.trains_on(number, found))) == list(train)
        assert list(np.flatnonzero(found == number)) == list(test)


def test_one_busy_day_leaves_no_fold_empty():
    days = ["2026-03-01", *["2026-03-02"] * 117, "2026-03-03", "2026-03-04"]
    found = divided(cut(table().assign(at=days), [1, 60]), Folds(3, time="at"))
    assert found.value_counts().to_dict() == {-1: 1, 0: 117, 1: 1, 2: 1}


def test_partitions_may_have_times_in_different_units():
    rows = table(8).assign(at=START + pd.to_timedelta([0, 1, 2, 3, 4, 5, 6, 7], "s"))
    late = rows[4:].assign(at=rows["at"][4:].dt.as_unit("s"))
    found = divided([late, rows[:4], late[:0]], Folds(3, time="at"))
    assert list(found) == [-1, -1, 0, 0, 1, 1, 2, 2]
    with pytest.raises(HeteroError, match="'at' mixes numbers and times"):
        divided([late, rows[:4].assign(at=1)], Folds(3, time="at"))


@pytest.mark.parametrize(
    ("rows", "folds", "message"),
    [
        (table(4), Folds(5), "5 folds need at least as many rows, but the data has 4"),
        (table(), Folds(15, group="user"), "as many groups, but 'user' has 14"),
        (table().assign(at=7), Folds(2, time="at"), "at least 3 different times.*'at' has 1"),
        (table(2).assign(at=[1, 2]), Folds(2, time="at"), "at least 3 different.*'at' has 2"),
        (table(), Folds(2, group="city"), "Every row needs a group"),
        (table().assign(at=pd.NaT), Folds(2, time="at"), "Every row needs a time"),
    ],
    ids=["rows", "groups", "one-time", "two-rows", "no-group", "no-time"],
)
def test_rows_that_cannot_fill_the_folds_are_refused(rows, folds, message):
    with pytest.raises(HeteroError, match=message):
        divided([rows], folds)


def test_a_class_that_a_fold_lacks_is_refused_or_reported():
    def check(pairs, names=(), **kind):
        warnings = []
        check_classes(dict.fromkeys(pairs, 1), Folds(3, **kind), "abc", names, warnings.append)
        return warnings

    both = [(fold, code) for fold in range(3) for code in range(2)]
    assert check(both, ["auc"]) == []
    training, held_out = check([*both, (1, 2)], ["auc"])
    assert "'c' is missing from the training rows" in training
    assert "'c' is missing from the held-out rows" in held_out
    assert len(check(both[:-1], ["logloss"])) == 1
    with pytest.raises(HeteroError, match=r"'auc' needs rows of two.*fold 2.*'a'.*stratify=True"):
        check(both[:-1], ["auc"])
    with pytest.raises(HeteroError, match="training rows of fold 0 are all of the class 'b'"):
        check([(-1, 1), *both], time="at")
