"""Files that differ from one another."""

import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError, read_data
from tests.data.helpers import read, save, values

NOON = datetime.datetime(2024, 5, 1, 12)


def test_columns_in_another_order_are_matched_by_name(tmp_path):
    save(tmp_path / "1.csv", "a,b\n1,10\n")
    save(tmp_path / "2.csv", "b,a\n20,2\n")
    assert values(read(tmp_path)) == {"a": [1, 2], "b": [10, 20]}


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_missing_column_is_filled_with_a_warning_or_refused_if_strict(tmp_path, caplog, format):
    first, second = ("a,b\n1,2\n", "a,c\n3,x\n")
    if format == "parquet":
        first, second = {"a": [1], "b": [2]}, {"a": [3], "c": ["x"]}
    save(tmp_path / f"1.{format}", first)
    save(tmp_path / f"2.{format}", second)
    assert values(read(tmp_path)) == {"a": [1, 3], "b": [2, None], "c": [None, "x"]}
    assert f"'b' is missing from {tmp_path}/2.{format}" in caplog.text
    assert f"'c' is missing from {tmp_path}/1.{format}" in caplog.text
    assert values(read(tmp_path, columns=["c"])) == {"c": [None, "x"]}
    with pytest.raises(HeteroError, match=rf"'b' is missing from .*2\.{format}"):
        read(tmp_path, strict=True)
    assert values(read(tmp_path, strict=True, columns=["a"])) == {"a": [1, 3]}


@pytest.mark.parametrize(("last", "expected"), [("", None), ("2.5", 2.5)])
def test_a_first_blank_or_fraction_in_the_last_file(tmp_path, last, expected):
    for i in range(12):
        save(tmp_path / f"{i}.csv", f"k,n\n{i},{i if i < 11 else last}\n")
    assert values(read(tmp_path))["n"] == [*range(11), expected]


def test_late_text_is_named_unless_it_is_declared_or_unused(tmp_path):
    path = save(tmp_path / "late.csv", "k,n\n" + "1,2\n" * 50_000 + "1,unknown\n")
    frame = read_data.fn(path, blocksize="50kB")
    with pytest.raises(
        HeteroError, match=r"'n' of .*late\.csv holds 'unknown' in row 50001.*dtypes"
    ):
        frame.compute()
    assert frame.k.sum().compute() == 50_001
    assert read(path, dtypes={"n": str})["n"].tolist()[-2:] == ["2", "unknown"]


def test_a_conflict_names_both_files_and_the_column(tmp_path):
    save(tmp_path / "1.parquet", {"k": [1], "n": [1]})
    save(tmp_path / "2.parquet", {"k": [2], "n": ["x"]})
    with pytest.raises(HeteroError, match=r"'n' holds int64 in .*1\.parquet, but text in .*2\.par"):
        read_data.fn(tmp_path, columns=["n"])
    assert read_data.fn(tmp_path)[["k"]].compute()["k"].tolist() == [1, 2]
    assert values(read(tmp_path, dtypes={"n": "str"}))["n"] == ["1", "x"]


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (pa.array([1], "int8"), pa.array([2**40]), "int64"),
        (pa.array([255], "uint8"), pa.array([-1], "int8"), "int16"),
        (pa.array([2**24 + 1], "int32"), pa.array([0.5], "float32"), "float64"),
        (pa.array([1]), pa.array([None, 2]), "float64"),
        (pa.array([2**60 + 1]), pa.array([None, 2]), "Int64"),
        (pa.array([True]), pa.array([None, False]), "boolean"),
        (pa.nulls(1), pa.array(["x"]), "str"),
        (pa.array([None], "float64"), pa.array(["x"]), "str"),
        (pa.array([], "string"), pa.array([1]), "int64"),
        (pa.array(["x"]).dictionary_encode(), pa.array(["y"]), "str"),
        (pa.array([NOON], pa.timestamp("ms")), pa.array([NOON]), "datetime64[us]"),
    ],
)
def test_parquet_types_are_unified(tmp_path, first, second, dtype):
    save(tmp_path / "1.parquet", {"n": first})
    save(tmp_path / "2.parquet", {"n": second})
    frame = read(tmp_path, files_per_partition=1)
    assert str(frame["n"].dtype) == dtype
    assert values(frame)["n"] == first.to_pylist() + second.to_pylist()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([2**60 + 1]), pa.array([0.5])),
        (pa.array([2**63], "uint64"), pa.array([-1])),
        (pa.array([NOON]), pa.array([NOON], pa.timestamp("us", "UTC"))),
        (pa.array([True]), pa.array([2])),
    ],
)
def test_types_that_would_lose_something_are_refused(tmp_path, first, second):
    save(tmp_path / "1.parquet", {"n": first})
    save(tmp_path / "2.parquet", {"n": second})
    with pytest.raises(HeteroError, match=r"1\.parquet") as caught:
        read(tmp_path)
    assert "'n'" in str(caught.value)


def test_decimals_become_floats_only_where_no_digit_is_lost(tmp_path):
    long = Decimal("12345678901234567890.12")
    frame = read(save(tmp_path / "a.parquet", {"short": [Decimal("0.07")], "long": [long]}))
    assert values(frame) == {"short": [0.07], "long": [long]}


def test_categories_may_differ_among_files(tmp_path):
    for name in "xy":
        pd.DataFrame({"c": pd.Categorical([name])}).to_parquet(tmp_path / f"{name}.parquet")
    frame = read_data.fn(tmp_path, files_per_partition=1)
    assert not frame.c.cat.known
    assert frame.compute()["c"].tolist() == ["x", "y"]


def test_leading_zeros_in_one_file_keep_all_files_as_text(tmp_path):
    save(tmp_path / "1.csv", "zip\n98765\n")
    save(tmp_path / "2.csv", "zip\n01234\n")
    assert values(read(tmp_path)) == {"zip": ["98765", "01234"]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("1,2,3\n", "4,5\n", "With no header they cannot be matched"),
        ("a,b\n1,2\n", "3,4\n", r"1\.csv has a header, but .*2\.csv has none"),
        ("a,b\n1,2\n", "c,d\n3,4\n", "none in common"),
    ],
)
def test_files_that_cannot_be_matched_by_name(tmp_path, first, second, message):
    save(tmp_path / "1.csv", first)
    save(tmp_path / "2.csv", second)
    with pytest.raises(HeteroError, match=message):
        read(tmp_path)


@given(st.lists(st.none() | st.integers(-(2**63), 2**63 - 1), min_size=2, max_size=6), st.data())
def test_whole_numbers_survive_any_split_into_files(tmp_path_factory, numbers, data):
    folder, cut = tmp_path_factory.mktemp("split"), data.draw(st.integers(1, len(numbers) - 1))
    text = "k,n\n" + "".join(f"1,{'' if n is None else n}\n" for n in numbers[:cut])
    paths = [
        save(folder / "1.csv", text),
        save(
            folder / "2.parquet",
            {"n": pa.array(numbers[cut:], "int64"), "k": [1] * len(numbers[cut:])},
        ),
    ]
    assert values(read(paths))["n"] == numbers
