"""Array operations that differ between host and GPU memory. Imports neither Prefect nor Dask."""

from typing import Any

import numpy as np

from prefect_hetero.errors import HeteroError


def is_on_gpu(data: Any) -> bool:
    return type(data).__module__.partition(".")[0] in ("cudf", "cupy")


def arrays_for(on_gpu: bool) -> Any:
    """Return the array module: CuPy for the GPU, and otherwise NumPy."""
    if not on_gpu:
        return np
    try:
        import cupy
    except ImportError as error:
        raise HeteroError(
            f"This GPU worker has a GPU, but cannot import CuPy ({error}). Install the `gpu` "
            "extra of prefect-hetero there."
        ) from None
    return cupy


def moved(array: Any, on_gpu: bool) -> Any:
    """Return the array in GPU or host memory. It is copied only if it is not already there."""
    if is_on_gpu(array) == on_gpu:
        return array
    return arrays_for(True).asarray(array) if on_gpu else array.get()


def column_values(column: Any, dtype: str) -> Any:
    """Return a pandas or cuDF column as floats on the same device, with NaN for missing values."""
    if is_on_gpu(column):
        return column.astype(dtype).to_cupy(na_value=np.nan)
    with np.errstate(over="ignore"):
        if is_plain(column):
            return column.to_numpy(dtype)
        return column.to_numpy(dtype, na_value=np.nan)


def is_plain(column: Any) -> bool:
    """Return whether a column is a NumPy array of numbers, which can be read without a copy."""
    dtype = column.dtype
    return not is_on_gpu(column) and isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def put(target: Any, rows: Any, array: Any) -> None:
    """Copy an array into rows of another. A slice of rows needs no intermediate copy on the GPU."""
    if is_on_gpu(target) and not is_on_gpu(array) and isinstance(rows, slice):
        target[rows].set(np.ascontiguousarray(array))
    else:
        target[rows] = moved(array, is_on_gpu(target))
