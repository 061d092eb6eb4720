"""Hashes that are the same on every worker. Imports neither Prefect nor Dask."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from prefect_hetero.data.devices import is_on_gpu
from prefect_hetero.errors import HeteroError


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


def incomplete(name: Hashable, role: str, missing: int, rows: int) -> HeteroError:
    """Return the error for a column that must not have missing values."""
    return HeteroError(
        f"Every row needs a {role}, but {name!r} is missing in {missing} of the {rows} rows of "
        "one partition. Drop or fill those rows first."
    )
