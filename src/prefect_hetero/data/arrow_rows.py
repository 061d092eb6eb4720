"""A partition as Arrow read it, for when no pandas step lies between the read and the packing."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from prefect_hetero.data.conversion import to_pandas
from prefect_hetero.data.schema import Column


class ArrowRows:
    """Gives plain numbers with no copy, and any other column as the pandas frame would have it."""

    def __init__(self, table: pa.Table, columns: Sequence[Column]) -> None:
        self._table = table
        self._columns: dict[Hashable, Column] = {column.name: column for column in columns}

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, name: Hashable) -> pd.Series:
        return to_pandas(self._table.select([name]), [self._columns[name]])[name]

    def __sizeof__(self) -> int:
        return int(self._table.nbytes)

    def numbers(self, name: Hashable) -> "Chunks | None":
        """Return a column of integers or floats, with NaN for what is missing."""
        values = self._table[name]
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            return None
        return Chunks([chunk.to_numpy(zero_copy_only=False) for chunk in values.chunks])


class Chunks:
    """Arrays that can be sliced as one.

    >>> Chunks([np.arange(3), np.arange(0), np.arange(3, 5)])[2:9]
    array([2, 3, 4])
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays, self._edges = arrays, [0, *accumulate(map(len, arrays))]

    def __getitem__(self, rows: slice) -> Any:
        edges, start, stop = self._edges, rows.start, min(rows.stop, self._edges[-1])
        cuts = [
            self._arrays[at][max(start - edges[at], 0) : stop - edges[at]]
            for at in range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
        ]
        return cuts[0] if len(cuts) == 1 else np.concatenate(cuts)
