"""A stratified split gives each class its share to the nearest row."""

import logging

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_hetero import HeteroError
from prefect_hetero.data.split_by_class import MOST_CLASSES
from tests.data.test_split_by_time import frame_of
from tests.data.test_splitting import REPEATING, halves_of


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 60), max_size=8), st.floats(0.01, 0.99), st.integers(), st.booleans()
)
def test_each_class_gets_its_share_in_any_partitions(sizes, test, seed, is_shuffled):
    classes = np.repeat(np.arange(len(sizes) + 1), [100, *sizes])
    rows = pd.DataFrame({"y": np.random.default_rng(0).permutation(classes)})
    rows["x"] = rows.index % 3
    found = []
    for partitions in (1, 4):
        frame = dd.from_pandas(rows, npartitions=partitions)
        frame = frame.shuffle("x", shuffle_method="tasks") if is_shuffled else frame
        train, chosen = halves_of(frame, stratify="y", test=test, seed=seed)
        pd.testing.assert_frame_equal(pd.concat([train, chosen]).sort_index(), rows)
        for value, size in rows.y.value_counts().items():
            assert (chosen.y == value).sum() == min(round(size * test), size - 1)
        found.append(sorted(chosen.index))
    assert found[0] == found[1]


def test_the_seed_decides_and_every_row_has_the_same_chance():
    frame = dd.from_pandas(REPEATING, npartitions=2)
    found = [tuple(halves_of(frame, stratify="key", seed=seed)[1].index) for seed in range(8)]
    assert len(set(found)) == 8
    assert np.bincount(np.concatenate(found) // 100) == pytest.approx([160] * 4, abs=35)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["a", "None", None], ["a", "None", np.nan]),
        (pd.Categorical(["a", "b", None]), pd.Categorical(["a", "b", None], ["c", "b", "a"])),
        (pd.array([1, 2, None], "Int64"), [1.0, 2.0, np.nan]),
        (pd.array([True, False, None], "boolean"), [True, False, None]),
        ([2**62, 2**62 + 1, 0], [2**62, 2**62 + 1, 0]),
        (np.array([1, 2, "NaT"], "M8[s]"), np.array([1000, 2000, "NaT"], "M8[ms]")),
        (pd.arrays.ArrowExtensionArray(pa.array([0.0, 1, np.nan])), [-0.0, 1, None]),
        ([1, "1", (1, 2)], [1, "1", (1, 2)]),
    ],
)
def test_equal_values_are_one_class_whatever_their_dtype(first, second):
    # Three rows give one test row, but two partitions that were counted apart would give two.
    frame = frame_of(pd.Series(first).repeat(3), pd.Series(second).repeat(3))
    assert sorted(halves_of(frame, stratify="t")[1].index) == [0, 1, 2]


def test_the_log_names_rare_classes_and_missing_values(caplog):
    caplog.set_level(logging.INFO, "prefect_hetero")
    halves_of(frame_of(["a"] * 13 + ["b"] * 2, [None] * 5), stratify="t")
    summary, rare = caplog.records
    assert "4 of 20 rows, or 20.0%" in summary.message
    assert "The 5 rows that lack it count as a class" in summary.message
    assert rare.levelname == "WARNING"
    assert "too rare to have a test row: 'b'." in rare.message


def test_the_most_classes_are_split_exactly():
    frame = frame_of(*[np.arange(MOST_CLASSES)] * 5)
    assert sorted(halves_of(frame, stratify="t")[1].t) == list(range(MOST_CLASSES))


@pytest.mark.parametrize(
    ("partitions", "options", "message"),
    [
        ([range(MOST_CLASSES + 1)], {}, "at most 10,000 classes, but 't' has at least 10,001"),
        ([range(MOST_CLASSES), [-1]], {}, "at most 10,000 classes"),
        ([[0.1, 0.2, 0.3]], {}, "No class of 't' has enough rows"),
        ([[[1], [2]]], {}, "one class for each row"),
        ([pd.array([[1], [2]], pd.ArrowDtype(pa.list_(pa.int8())))], {}, "one class for each row"),
        ([[]], {}, "no rows"),
        ([[1]], {"stratify": "tt"}, "no stratify column 'tt'"),
        ([[1]], {"stratify": True}, "name of one column, not True"),
        ([[1]], {"stratify": ["t"]}, "name of one column, not a list"),
        ([[1]], {"stratify": pd.Series([1])}, "name of one column, not a Series"),
        ([[1]], {"group": "t"}, "was given `group` and `stratify`"),
        ([[1]], {"time": "t"}, "was given `time` and `stratify`"),
        ([[1]], {"time": "t", "group": "t", "stratify": None}, "was given `group` and `time`"),
    ],
)
def test_a_senseless_split_is_refused(partitions, options, message):
    with pytest.raises(HeteroError, match=message):
        halves_of(frame_of(*partitions), **{"stratify": "t"} | options)
