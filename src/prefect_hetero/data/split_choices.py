"""Records which rows of a partition are test rows, and applies that record.

Each partition's choice goes into the task graph as one bit for each row, in the order of the rows'
hashes, beside a checksum of those hashes. A partition that Dask computes again is therefore split
as before, in whatever order its rows now come, or is found to differ.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefect_hetero.data.devices import column_values, is_on_gpu, moved
from prefect_hetero.data.hashing import hash_rows
from prefect_hetero.errors import HeteroError


@dataclass(frozen=True)
class Checksum:
    """Identifies the rows of a partition, in any order."""

    rows: int
    total: int

    @classmethod
    def of(cls, hashes: Any) -> "Checksum":
        return cls(len(hashes), int(hashes.sum()))

    def verify(self, found: "Checksum") -> None:
        if found != self:
            rows = "other values" if found.rows == self.rows else f"{found.rows:,}"
            raise HeteroError(
                f"A step before `split_data` is not deterministic. A partition of {self.rows:,} "
                f"rows was computed again, as happens when a worker is lost, and now has {rows}. "
                "Test rows could leak into training. Give each random step a seed, or write its "
                "result with `write_data` and read that."
            )


@dataclass(frozen=True)
class Choice:
    """Which of a partition's rows are test rows: packed bits, in the order of `sort_rows`."""

    checksum: Checksum
    is_test: bytes

    @classmethod
    def of(cls, checksum: Checksum, is_test: Any) -> "Choice":
        return cls(checksum, np.packbits(is_test).tobytes())


def on_host(partition: Any) -> Any:
    return partition.to_pandas() if is_on_gpu(partition) else partition


def sort_rows(rows: Any, by: Hashable | None = None) -> tuple[Any, Any]:
    """Return the rows' hashes in ascending order, and the position of the row of each.

    `by` is the column that decides the split. Rows that differ in it are never interchanged.
    """
    hashes, order = hash_rows(rows), np.arange(len(rows))
    # Equal rows go by their index. It is not hashed, because a merge numbers the rows anew.
    with suppress(TypeError):
        if not rows.index.is_monotonic_increasing:
            order = rows.index.argsort()
    # The hash drops the last digits of a fraction, such as those of seconds since 1970.
    if by is not None and by in rows.columns and rows[by].dtype.kind == "f":
        order = order[np.argsort(column_values(rows[by], "float64")[order], kind="stable")]
    order = order[np.argsort(hashes[order], kind="stable")]
    return hashes[order], order


def checksum_of(partition: Any) -> Checksum:
    return Checksum.of(hash_rows(on_host(partition)))


def split_partition(partition: Any, choice: Choice, by: Hashable | None) -> tuple[Any, ...]:
    """Return the training rows and the test rows."""
    hashes, order = sort_rows(on_host(partition), by)
    choice.checksum.verify(Checksum.of(hashes))
    is_test = np.empty(len(order), bool)
    is_test[order] = np.unpackbits(np.frombuffer(choice.is_test, "uint8"), count=len(order))
    return tuple(
        partition.iloc[moved(np.flatnonzero(chosen), is_on_gpu(partition))]
        for chosen in (~is_test, is_test)
    )
