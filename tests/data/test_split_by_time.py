"""A split by time cuts exactly where plain pandas would, whatever the column's type."""

import datetime
import decimal
import logging

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_hetero import HeteroError, read_data
from prefect_hetero.data.ranks import Cuts, find_cuts
from prefect_hetero.data.split_choices import sort_rows
from tests.data.test_splitting import halves_of

DAYS = ["1969-12-31", "2024-02-29", "2024-10-01", "9999-12-31"]
DATES = [datetime.date.fromisoformat(day) for day in DAYS]


def frame_of(*partitions):
    """Make a frame whose partitions keep their own dtypes, as those of `map_partitions` can."""
    parts = [pd.DataFrame({"t": values}) for values in partitions]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(
            lambda n: parts[n], range(len(parts)), meta=parts[0][:0], enforce_metadata=False
        )


@given(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 5), min_size=1), st.data())
def test_a_cut_has_its_rank_or_is_the_tie_that_spans_it(values, data):
    keys, count = np.sort(np.array(values, "uint64")), len(values)
    ranks = data.draw(st.lists(st.integers(0, count - 1), min_size=1))
    widest = Cuts(*([each] * len(ranks) for each in (0, 0, count)))
    cuts = find_cuts(keys.searchsorted, ranks, widest, 64)
    for rank, key, below, through in zip(ranks, cuts.keys, cuts.below, cuts.through, strict=True):
        assert below == (keys < key).sum()
        assert below == rank or below < rank < through == (keys <= key).sum()


@settings(max_examples=40)
@given(
    st.one_of(
        st.lists(each, min_size=2, max_size=60).filter(lambda times: len(set(times)) > 1)
        for each in (
            st.integers(-3, 3),
            st.integers(-(2**63), 2**63 - 1),
            st.floats(allow_nan=False),
            st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)),
        )
    ),
    st.floats(0.001, 0.999),
    st.integers(1, 5),
)
def test_the_test_rows_are_the_latest_and_as_near_the_share_as_can_be(times, test, partitions):
    rows = pd.DataFrame({"t": times})
    train, later = halves_of(dd.from_pandas(rows, npartitions=partitions), time="t", test=test)
    pd.testing.assert_frame_equal(later, rows[rows.t >= later.t.min()])
    pd.testing.assert_frame_equal(train, rows[rows.t < later.t.min()])
    possible = [(rows.t >= cut).sum() for cut in sorted(set(rows.t))[1:]]
    assert len(later) in possible
    nearest = min(abs(size - len(rows) * test) for size in possible)
    assert abs(len(later) - len(rows) * test) == pytest.approx(nearest, abs=1e-9)


ASCENDING = {
    "nanoseconds": pd.to_datetime(1_700_000_000 * 10**9 + np.arange(4)),
    "clocks-go-back": pd.date_range("2024-10-27 02:20+02:00", periods=4, freq="25min").tz_convert(
        "Europe/Oslo"
    ),
    "far-future": np.array(DAYS, "M8[s]"),
    "arrow-dates": pd.array(DATES, pd.ArrowDtype(pa.date32())),
    "date-objects": DATES,
    "periods": pd.period_range("2024-11", periods=4, freq="M"),
    "durations": pd.to_timedelta([-1, 0, 1, 2]),
    "large": 2**62 + np.arange(4),
    "unsigned": pd.array([0, 2**63, 2**64 - 2, 2**64 - 1], "UInt64"),
    "fractions": 1.7e9 + np.arange(4) / 1000,
    "decimals": [decimal.Decimal(n) / 2 for n in (-1, 4, 19, 20)],
    "large-decimals": [decimal.Decimal(2**62 + n) for n in range(4)],
    "days": [*DAYS[:3], "2024-10-01 00:00:00.000000001"],
    "months": ["2023", "2023-12", "2024-02", "2024-10"],
    "compact": ["20231231", "20240101", "20240101T0100", "20240102"],
    "unpadded": ["2024-2-1", "2024-9-30", "2024/10/1", "2024-10-02"],
    "offsets": [f"2024-01-01T{t}" for t in ("12:00+09:00", "04:00Z", "00:00-05:00", "07:00+0100")],
    "categories": pd.Categorical([*DAYS[:3], "2025"], ["2025", "unused", *DAYS[2::-1]]),
    "number-categories": pd.Categorical([1, 2, 10, 11], [11, 10, 2, 1]),
}


@pytest.mark.parametrize("times", ASCENDING.values(), ids=ASCENDING)
def test_every_kind_of_time_is_put_in_order(times):
    column = pd.Series(times)
    frame = frame_of(column[[3, 0]], column[:0], column[[2, 1]])
    for size in (1, 2, 3):
        later = halves_of(frame, time="t", test=size / 4)[1]
        assert sorted(later.index) == list(range(4 - size, 4))


@pytest.mark.parametrize(
    ("partitions", "message"),
    [
        ([["01/02/2024", "12/31/2023"]], "ISO 8601.*the text '(01/02/2024|12/31/2023)'"),
        ([["9", "10"]], "ISO 8601"),
        ([["2024-01-01", "2024-13-01"]], "the text '2024-13-01'"),
        ([["2024-01-01", "now"]], "the text 'now'"),
        ([["2024-01-01", ""]], "the text ''"),
        ([["2024-01-01", "2024-01-02T00:00Z"]], "mixes times with a zone and times without"),
        ([["2024-01-01"], ["2024-01-02T00:00Z"]], "mixes times with a zone and times without"),
        ([[pd.Timestamp(0), pd.Timestamp(1, tz="UTC")]], "mixes times with a zone"),
        ([[1], ["2024-01-01"]], "mixes numbers and times"),
        ([[1, "a"]], "several types"),
        ([[True, False]], "type bool"),
        ([np.array(DAYS, "M8[s]"), pd.to_datetime([1])], "one unit"),
        ([[1.0, 2.0], [np.nan]], "needs a time, but 't' is missing in 1 of"),
        ([pd.to_datetime([1, 2, None])], "missing in 1 of"),
        ([pd.arrays.ArrowExtensionArray(pa.array([1, 2, np.nan]))], "missing in 1 of"),
        ([DATES[1:2], DATES[1:2]], "two different times, but 't' is 2024-02-29 in every row"),
        ([[0.0, -0.0]], "two different times"),
        ([[]], "no rows"),
    ],
)
def test_times_without_a_certain_order_are_refused(partitions, message):
    with pytest.raises(HeteroError, match=message):
        halves_of(frame_of(*partitions), time="t")


@pytest.mark.parametrize(
    "partitions",
    [
        ([1, 3], [0.5, 2.5]),
        (np.array([1, 3], "M8[s]"), np.array([500, 2500], "M8[ms]")),
    ],
)
def test_partitions_of_different_dtypes_are_compared_by_value(partitions):
    assert list(halves_of(frame_of(*partitions), time="t", test=0.5)[1].index) == [1, 1]


def test_the_time_can_be_the_index_or_a_partition_key(tmp_path):
    rows = pd.DataFrame({"day": np.repeat(["2024-01-30", "2024-01-31", "2024-02-01"], 2), "x": 1})
    rows.to_parquet(tmp_path, partition_cols=["day"])
    indexed = dd.from_pandas(rows.set_index("day"), npartitions=2)
    for frame in (indexed, dd.read_parquet(tmp_path), read_data.fn(tmp_path)):
        later = halves_of(frame, time="day", test=0.3)[1].reset_index()
        assert list(later.day.astype(str)) == ["2024-02-01"] * 2


def test_the_log_gives_the_cut_and_warns_if_ties_move_it_far(caplog):
    caplog.set_level(logging.INFO, "prefect_hetero")
    halves_of(frame_of(pd.date_range("2024-01-01", periods=10, tz="Europe/Oslo")), time="t")
    halves_of(frame_of(DATES[1:3] * 5), time="t")
    exact, far = caplog.records
    assert exact.levelname == "INFO"
    assert "'t' is 2024-01-08T23:00:00Z or later: 2 of 10, or 20.0%" in exact.message
    assert far.levelname == "WARNING"
    assert "2024-10-01 or later: 5 of 10, or 50.0%. That is the nearest to 20.0%" in far.message


def test_rows_that_differ_only_in_the_last_digits_of_their_time_are_not_interchanged():
    times = 1.7e9 + np.array([0.25, 0.5])
    for each in (times, times[::-1]):
        assert list(each[sort_rows(pd.DataFrame({"t": each}), by="t")[1]]) == list(times)
