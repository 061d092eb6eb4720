"""Real files, written by other people's programs."""

import pandas as pd
import pyarrow.parquet as pq
import pytest

from prefect_hetero import HeteroError
from tests.data.helpers import read
from tests.support import sample


@pytest.mark.parametrize("name", ["binary.train", "binary.test"])
def test_higgs_has_tabs_and_no_header(name):
    path = sample(f"higgs/{name}")
    expected = pd.read_csv(path, sep="\t", header=None)
    pd.testing.assert_frame_equal(read(path), expected.rename(columns=str), rtol=1e-14)


@pytest.mark.parametrize("year", [2013, 2014, 2015])
def test_taxi_trips(year):
    path = sample(f"taxi/yellow_{year}.csv")
    expected = pd.read_csv(path).rename(columns=str.strip)
    pd.testing.assert_frame_equal(read(path, blocksize="40kB"), expected, rtol=1e-14)


def test_taxi_years_read_together_once_the_conflict_is_settled():
    with pytest.raises(HeteroError, match=r"'payment_type' holds text in .*2013.*int64 in .*2015"):
        read(sample("taxi"))
    assert read(sample("taxi"), dtypes={"payment_type": "str"}).shape == (997 + 19 + 999, 24)


def test_every_parquet_file_gives_the_same_values_as_pyarrow():
    paths = sorted(
        set(sample("parquet").glob("*.parquet")) - {sample("parquet/int96_from_spark.parquet")}
    )
    assert paths
    for path in paths:
        frame, table = read(path), pq.read_table(path)
        assert list(frame) == table.column_names
        for name in frame:
            expected = [
                value.decode() if isinstance(value, bytes) else value
                for value in table[name].to_pylist()
            ]
            assert without_nan(frame[name].tolist()) == without_nan(expected), (path.name, name)


def without_nan(items):
    return [None if item is pd.NA or item != item else item for item in items]


def test_int96_times_keep_their_far_years():
    times = read(sample("parquet/int96_from_spark.parquet"))["a"].to_numpy()
    years = times.astype("datetime64[Y]").astype(str).tolist()
    assert years == ["2024", "2024", "9999", "2024", "NaT", "290000"]


def test_bare_bytes_and_strings_are_one_column():
    frame = read(sample("parquet") / "alltypes*")
    assert len(frame) == 7312
    assert set(frame["string_col"]) == set("0123456789")
