"""Reads a column as times that can be compared exactly. Imports neither Prefect nor Dask."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prefect_hetero.data.hashing import incomplete
from prefect_hetero.data.metadata import shorten
from prefect_hetero.errors import HeteroError

_ZONED, _LOCAL = "times with a zone", "times without a zone"
_CLOCK = r"[T ]\d\d(:?\d\d(:?\d\d(\.\d+)?)?)?"
_ZONE = r" ?(Z|[+-]\d\d(:?\d\d)?)"
# pandas also takes "now", "NaT" and any four digits for ISO 8601.
_ISO = rf"^((19|20)\d\d|\d{{4}}-\d\d|(\d{{4}}[-/]\d\d?[-/]\d\d?|\d{{8}})({_CLOCK}({_ZONE})?)?)$"
_SIGN = np.uint64(2**63)


@dataclass(frozen=True)
class Times:
    """A NumPy array of times, durations or numbers, and in words which of those they are."""

    values: Any
    kind: str

    def extremes(self) -> "Times":
        """Return only the earliest and the latest, or nothing if there are no rows."""
        if not len(self.values):
            return self
        return replace(self, values=self.values[[self.values.argmin(), self.values.argmax()]])

    def keys(self, dtype: np.dtype[Any]) -> Any:
        """Return unsigned integers that sort as the values do, once those are cast to `dtype`.

        >>> Times(np.array([0.5, -2, -0.0, -1]), "numbers").keys(np.dtype(float)).argsort()
        array([1, 3, 2, 0])
        """
        values = self.values.astype(dtype)
        if dtype.kind == "f":
            bits = (values + 0.0).view("uint64")
            return np.where(bits >= _SIGN, ~bits, bits | _SIGN)
        return values if dtype.kind == "u" else values.view("uint64") ^ _SIGN

    def earliest(self) -> str:
        """Describe the earliest value for a message."""
        value = self.values.min()
        if self.values.dtype.kind != "M":
            return str(value)
        if self.kind == _ZONED:
            unit: Any = "s" if value == value.astype("M8[s]") else None
            return str(np.datetime_as_string(value, unit, timezone="UTC"))
        return str(np.datetime_as_string(value, "auto"))


def times_of(column: pd.Series, name: Hashable) -> Times:
    """Read a partition's column, and refuse it if the order of its rows in time is not certain."""
    if not len(column):
        return Times(np.empty(0, "int64"), "numbers")
    if missing := int(column.isna().sum()):
        raise incomplete(name, "time", missing, len(column))
    if isinstance(column.dtype, pd.CategoricalDtype):
        places, distinct = pd.factorize(column)
        times = times_of(pd.Series(distinct.astype(column.dtype.categories.dtype)), name)
        return replace(times, values=times.values[places])
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    # Arrow would silently take a mix of these for whatever the first one is.
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = column.map(str)
    try:
        cells = pa.array(column)
    except (pa.ArrowException, OverflowError):
        raise _not_times(name, "values of several types, or integers beyond 64 bits") from None
    return _from_arrow(cells.combine_chunks() if hasattr(cells, "chunks") else cells, name)


def common_dtype(partitions: Sequence[Times], name: Hashable) -> np.dtype[Any]:
    """Return the dtype in which to compare partitions, given the extremes of those with rows.

    They need not agree with the frame's metadata. For example, `to_datetime` picks a unit for each.
    """
    if len(kinds := sorted({times.kind for times in partitions})) > 1:
        raise _mixed(name, kinds)
    dtype = np.result_type(*{times.values.dtype for times in partitions})
    if dtype.kind in "mM":
        unit = np.datetime_data(dtype)[0]
        for times in partitions:
            step = np.timedelta64(1, np.datetime_data(times.values.dtype))  # type: ignore[arg-type]
            factor = int(step.astype(f"m8[{unit}]").astype("int64"))
            if max(map(abs, times.values.view("int64").tolist())) * factor >= 2**63:
                raise HeteroError(
                    f"The time column {name!r} has the unit {unit!r} in some partitions, and in "
                    f"others values that do not fit it: {times.values[0]} to {times.values[1]}. "
                    "Convert it to one unit first."
                )
    return dtype


def merge_extremes(partitions: Sequence[Times], name: Hashable) -> Times:
    """Return the extremes of several partitions' extremes, in their `common_dtype`."""
    values = np.concatenate([t.values for t in partitions], dtype=common_dtype(partitions, name))
    return Times(values, partitions[0].kind).extremes()


def _from_arrow(cells: pa.Array, name: Hashable) -> Times:
    types, type = pa.types, cells.type
    if types.is_dictionary(type):
        return _from_arrow(cells.dictionary_decode(), name)
    if types.is_string(type) or types.is_large_string(type):
        encoded = cells.dictionary_encode()
        times = _parse(encoded.dictionary, name)
        return replace(times, values=times.values[encoded.indices.to_numpy()])
    values = cells.to_numpy(zero_copy_only=False)
    if types.is_timestamp(type) or types.is_date(type):
        return Times(values, _ZONED if getattr(type, "tz", None) else _LOCAL)
    if types.is_duration(type):
        return Times(values, "durations")
    if types.is_integer(type):
        return Times(values.astype("uint64" if type == pa.uint64() else "int64"), "numbers")
    if types.is_decimal(type):
        with suppress(pa.ArrowInvalid):
            return Times(cells.cast(pa.int64()).to_numpy(), "numbers")
    elif not types.is_floating(type):
        raise _not_times(name, f"values of type {type}")
    values = values.astype("float64")
    # In an Arrow column, NaN is not null.
    if missing := int(np.isnan(values).sum()):
        raise incomplete(name, "time", missing, len(values))
    return Times(values, "numbers")


def _parse(text: pa.Array, name: Hashable) -> Times:
    is_iso = pc.match_substring_regex(text, _ISO)
    cells = pc.if_else(is_iso, text, None).to_pandas()
    parsed = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if len(bad := np.flatnonzero(parsed.isna())):
        raise _not_times(name, f"the text {shorten(text[bad[0]].as_py())}")
    has_zone = pc.match_substring_regex(text, f"{_CLOCK}{_ZONE}$")
    if pc.any(has_zone).as_py() and not pc.all(has_zone).as_py():
        raise _mixed(name, [_ZONED, _LOCAL])
    return Times(parsed.dt.tz_localize(None).to_numpy(), _ZONED if has_zone[0].as_py() else _LOCAL)


def _not_times(name: Hashable, found: str) -> HeteroError:
    return HeteroError(
        "`time` needs timestamps, dates, numbers, or ISO 8601 text such as '2026-03-01' or "
        f"'2026-03-01T14:30:00Z', but {name!r} has {found}. Convert the column first, for "
        "example with `dask.dataframe.to_datetime` and its `format`."
    )


def _mixed(name: Hashable, kinds: Sequence[str]) -> HeteroError:
    return HeteroError(
        f"The time column {name!r} mixes {' and '.join(kinds)}, which cannot be put in order. "
        "Convert it to one of them first."
    )
