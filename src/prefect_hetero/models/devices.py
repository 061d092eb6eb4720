"""The few steps that differ between host memory and a card's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prefect_hetero.errors import HeteroError


def is_on_card(data: Any) -> bool:
    return type(data).__module__.partition(".")[0] in ("cudf", "cupy")


def arrays_for(on_card: bool) -> Any:
    """Return NumPy, or CuPy."""
    if not on_card:
        return np
    try:
        import cupy
    except ImportError as error:
        raise HeteroError(
            f"This GPU worker has a card, but cannot import CuPy ({error}). Install the `gpu` "
            "extra of prefect-hetero there."
        ) from None
    return cupy


def column_values(column: Any, dtype: str) -> Any:
    """Return a pandas or cuDF column as floats, where it lies, with NaN for what is missing."""
    if is_on_card(column):
        return column.astype(dtype).to_cupy(na_value=np.nan)
    with np.errstate(over="ignore"):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
            return column.to_numpy(dtype)
        return column.to_numpy(dtype, na_value=np.nan)


def join(arrays: Sequence[Any], on_card: bool) -> Any:
    """Stack arrays by rows. Each goes straight to its place, with no second copy in between."""
    if len(arrays) == 1 and is_on_card(arrays[0]) == on_card:
        return arrays[0]
    joined = arrays_for(on_card).empty((sum(map(len, arrays)), *arrays[0].shape[1:]), "float32")
    start = 0
    for array in filter(len, arrays):
        place = joined[start : start + len(array)]
        if on_card and not is_on_card(array):
            place.set(array)
        else:
            place[...] = array if on_card or not is_on_card(array) else array.get()
        start += len(array)
    return joined
