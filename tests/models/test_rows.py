"""Packing, encoding, scattering, splitting and measuring rows, with no cluster."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError, split_data
from prefect_hetero.data.columns import dtypes_of
from prefect_hetero.data.hashing import hash_values
from prefect_hetero.data.split_at_random import shuffled
from prefect_hetero.dataset import checksums, packing, partitions
from prefect_hetero.models import categories
from prefect_hetero.models.columns import choose_columns
from tests.models.cases import TRAIN, spread

NAN = np.nan


def packed(frame, **options):
    return packing.pack(frame, choose_columns(dtypes_of(frame), "y", **options))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([1, None, 3], "Int64"), [1, NAN, 3]),
        (pd.array([True, None, False], "boolean"), [1, NAN, 0]),
        (pd.array([1.5, None, 3], pd.ArrowDtype(pa.float64())), [1.5, NAN, 3]),
        (pd.array([1, None, 3], pd.ArrowDtype(pa.decimal128(5, 2))), [1, NAN, 3]),
        (np.array([1, NAN, 3], "float16"), [1, NAN, 3]),
        (pd.array(["b", None, "a"], "string"), [1, NAN, 0]),
        (pd.array(["b", None, "a"], pd.ArrowDtype(pa.large_string())), [1, NAN, 0]),
        (pd.Categorical([30, None, 4], categories=[30, 7, 4]), [1, NAN, 0]),
        (pd.Series(["b", None, 5], dtype=object), [1, NAN, 0]),
    ],
)
def test_every_type_becomes_float32(column, expected):
    result = packed(pd.DataFrame({"x": column, "y": 0}))
    np.testing.assert_array_equal(result["data"], np.array([expected], "float32").T, strict=True)


def test_a_long_partition_is_packed_chunk_by_chunk():
    values = np.random.default_rng(0).standard_normal((5000, 200))
    frame = pd.DataFrame(values).assign(y=0)
    np.testing.assert_array_equal(packed(frame)["data"], values.astype("float32"))
    frame.iloc[-1, 150] = -1e39
    with pytest.raises(HeteroError, match=r"150 must be finite, but holds -1e\+39, too large"):
        packed(frame)


@pytest.mark.parametrize(
    ("values", "is_imprecise"),
    [([2**24 + 1, 0], True), ([2**24, 2**30], False), ([2**24 + 1, 0.5], False)],
)
def test_only_whole_numbers_that_change_count_as_imprecise(values, is_imprecise):
    assert bool(packed(pd.DataFrame({"x": values, "y": 0}))["statistics"].imprecise) == is_imprecise


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": pd.to_datetime(["2020-01-01"])}, {}, "'x' is datetime64"),
        ({"x": [[1, 2]]}, {}, "must hold single values"),
        ({"x": np.arange(70_000).astype(str)}, {}, "may have 65,536 distinct values"),
        ({"x": [1], "w": [-1]}, {"weight": "w"}, "cannot be negative"),
        ({"x": [1], "w": [1e39]}, {"weight": "w"}, "too large for float32"),
        ({"x": [1], "m": [1e39]}, {"base_margin": "m"}, "too large for float32"),
        ({"x": [1]}, {"features": ["x", "y"]}, "also among the features"),
        ({"x": [1]}, {"group": "y"}, "both the label and the group"),
        ({"x": [1]}, {"exclude": "x"}, "No column is left"),
    ],
)
def test_unfit_columns_are_refused(columns, options, message):
    with pytest.raises(HeteroError, match=message):
        packed(pd.DataFrame(columns).assign(y=0), **options)


@pytest.mark.parametrize(
    ("values", "levels", "codes"),
    [
        ([7, 8, 9], ["07", "8", "x"], [0, 1, NAN]),
        ([7.0, NAN], [3, 7], [1, NAN]),
        (["7", "x"], [3, 7], [1, NAN]),
        ([True, False], ["false", "maybe", "true"], [2, 0]),
        ([7], ["07", "7"], [NAN]),
        (["07", "a"], ["7", "A"], [NAN, NAN]),
    ],
)
def test_a_value_is_found_even_if_its_file_gave_it_another_type(values, levels, codes):
    np.testing.assert_array_equal(categories.Codebook(levels).encode(pd.Series(values), "c"), codes)


def test_a_group_has_one_hash_whatever_its_dtype():
    dtypes = ("int8", "int64", "Int32", "float64", "category")
    hashes = {tuple(hash_values(pd.Series([-3, 5], dtype=t), "", "")) for t in dtypes}
    assert len(hashes) == 1


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "é", "", None]), max_size=6), min_size=1),
    st.integers(1, 4),
    st.booleans(),
)
def test_scattering_keeps_every_row_and_gives_all_one_encoding(chunks, workers, grouped):
    texts = pd.array([text for chunk in chunks for text in chunk], "string")
    frame = pd.DataFrame({"x": texts, "y": np.arange(len(texts)), "q": np.arange(len(texts)) % 3})
    options = {"features": ["x"], "group": "q" if grouped else None}
    stops = np.cumsum([len(chunk) for chunk in chunks])
    each = [packed(frame[e - len(p) : e], **options) for p, e in zip(chunks, stops, strict=True)]
    scattered = [
        partitions.join(
            [
                partitions.slice_for_worker(result, at, worker, workers)
                for at, result in enumerate(each)
            ],
            False,
        )
        for worker in range(workers)
    ]
    whole = packed(frame, **options)
    levels = partitions.Statistics.combine([result["statistics"] for result in scattered]).levels
    scattered = [partitions.reencode(result, [0], levels) for result in scattered]
    labels, codes = (
        np.concatenate([result[name] for result in scattered]) for name in ("label", "data")
    )
    np.testing.assert_array_equal(codes[np.argsort(labels)], whole["data"])
    assert sum(map(checksums.fingerprint, scattered)) % 2**64 == checksums.fingerprint(whole)
    if grouped:
        seen = [set(zip(result["qid"], result["label"] % 3, strict=True)) for result in scattered]
        assert sum(map(len, seen)) == frame["q"].nunique()
        assert all((np.diff(result["qid"]) >= 0).all() for result in scattered)


@given(st.integers(1, 300), st.integers(-5, 2**70))
def test_a_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(np.arange(count), count, seed)) == list(range(count))


def ids_of(frame, **options):
    with dask.config.set(scheduler="sync"):
        return [half["n"].compute().tolist() for half in split_data.fn(frame, **options)]


@pytest.mark.parametrize("how", ["in order", "shuffled", "grouped"])
def test_a_split_depends_on_the_seed_and_not_on_the_partitions(how):
    rows = TRAIN[["query", "grade"]].assign(n=np.arange(len(TRAIN)))

    def split(partitions, seed):
        frame = spread(rows, partitions)
        frame = frame.shuffle("query", shuffle_method="tasks") if how == "shuffled" else frame
        halves = ids_of(frame, test=0.3, seed=seed, group="query" if how == "grouped" else None)
        return [sorted(half) for half in halves]

    train, test = split(1, seed=1)
    assert sorted(train + test) == list(range(len(rows)))
    assert split(7, seed=1) == [train, test] != split(7, seed=2)
    assert len(test) == pytest.approx(900, abs={"in order": 0, "shuffled": 75, "grouped": 330}[how])
    assert np.mean(test) == pytest.approx(1500, abs=100)
    if how == "grouped":
        assert set(rows["query"].iloc[train]).isdisjoint(rows["query"].iloc[test])


def test_a_read_whose_partitions_dask_merges_is_split_like_any_other(tmp_path):
    rows = TRAIN[["a", "b", "value"]].assign(n=np.arange(len(TRAIN)))
    spread(rows, 9).to_parquet(tmp_path, write_index=False)
    assert ids_of(dd.read_parquet(tmp_path)[["n"]]) == ids_of(rows)


def test_equal_rows_are_split_too():
    frame = spread(pd.DataFrame({"n": np.zeros(1000, int)}))
    for each in (frame, frame.shuffle("n", shuffle_method="tasks")):
        assert len(ids_of(each)[1]) == pytest.approx(200, abs=40)


@pytest.mark.parametrize("options", [{"test": 0}, {"test": 20}, {"seed": None}, {"group": "no"}])
def test_a_senseless_split_is_refused(options):
    with pytest.raises(HeteroError, match=next(iter(options))):
        split_data.fn(TRAIN, **options)
