"""Hashes that are the same on every worker. Imports neither Prefect nor Dask."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from prefect_hetero.data.devices import column_values, is_on_gpu
from prefect_hetero.errors import HeteroError

_MISSING = np.array(np.nan).view("uint64")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def mix(values: Any) -> Any:
    """Scramble 64-bit integers. Distinct inputs give distinct outputs."""
    for _ in range(2):
        values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(31))


def hash_values(column: Any, name: Hashable, role: str) -> Any:
    """Return a 64-bit hash of each row on the host. Equal values hash alike, whatever the dtype."""
    places, distinct = pd.factorize(column.to_pandas() if is_on_gpu(column) else column)
    if missing := int((places < 0).sum()):
        raise incomplete(name, role, missing, len(column))
    values = np.asarray(distinct)
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = values.astype("int64")
        values = np.where(whole == values, whole, values.astype("float64").view("int64"))
    values = values.astype("int64") if values.dtype.kind in "biu" else values.astype(str)
    return pd.util.hash_array(values if values.dtype.kind == "i" else values.astype(object))[places]


def hash_rows(rows: pd.DataFrame) -> Any:
    """Return a 64-bit hash of each row's values, without its index.

    It ignores what differs between two computations of a deterministic frame, or between two
    partitionings: the type of a number, and the digits of a fraction that float32 would drop, as
    those of a sum depend on the order of its terms.

    >>> hashes = hash_rows(pd.DataFrame({"x": [0.1 + 0.2, 0.3, 0.31]}))
    >>> (hashes == hashes[0]).tolist()
    [True, True, False]
    """
    hashes = np.zeros(len(rows), "uint64")
    for _, column in rows.items():
        hashes += _cell_bits(column)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return mix(hashes)


def _cell_bits(column: pd.Series) -> Any:
    if column.dtype.kind in "biuf":
        return _number_bits(column)
    if column.dtype.kind in "mM" or isinstance(column.dtype, pd.CategoricalDtype | pd.StringDtype):
        bits = pd.util.hash_pandas_object(column, index=False).to_numpy()
    else:
        bits = pd.util.hash_array(np.array([_text(cell) for cell in column], object))
        numbers = np.array([_fits_float64(cell) for cell in column], bool)
        bits[numbers] = _number_bits(column[numbers].astype(object).astype("float64"))
    return np.where(column.isna().to_numpy(), _MISSING, bits)


def _number_bits(column: pd.Series) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        # Adding zero makes a copy, and turns -0.0 into 0.0.
        values = column_values(column, "float64") + 0.0
        if column.dtype.kind == "f" and column.dtype != "float32":
            values = np.where(values == np.rint(values), values, values.astype("float32") + 0.0)
    bits = values.view("uint64")
    bits[np.isnan(values)] = _MISSING
    if column.dtype.kind in "iu" and (large := np.abs(values) >= 2.0**53).any():
        bits[large] = mix(column[large].to_numpy(f"{column.dtype.kind}8").view("uint64"))
    return bits


def _fits_float64(cell: Any) -> bool:
    return isinstance(cell, _NUMBERS) and bool(-(2**53) < cell < 2**53)


def _text(cell: Any) -> str:
    """Describe a value of any type, such as a list, in the same way in every process."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, np.ndarray) and cell.dtype != object:
        return cell.tobytes().hex()
    if isinstance(cell, Mapping | set | frozenset):
        return repr(sorted(map(_text, cell.items() if isinstance(cell, Mapping) else cell)))
    if isinstance(cell, list | tuple | np.ndarray):
        return repr([_text(each) for each in cell])
    return _ADDRESS.sub("", repr(cell))


def incomplete(name: Hashable, role: str, missing: int, rows: int) -> HeteroError:
    """Return the error for a column that must not have missing values."""
    return HeteroError(
        f"Every row needs a {role}, but {name!r} is missing in {missing} of the {rows} rows of "
        "one partition. Drop or fill those rows first."
    )
