"""Splits a frame's rows at random, with the same result on every cluster."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from numbers import Integral, Real
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.data.hashing import hash_values, mix
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.pinning import is_repeatable

_FEISTEL_ROUNDS = 6
# Takes a partition and its number, and returns a mask of the rows for the test frame.
_RowChooser = Callable[[Any, int], Any]


@task(cache_policy=NO_CACHE, persist_result=False)
@builtin
def split_data(
    frame: Any, *, test: float = 0.2, seed: int = 0, group: Hashable | None = None
) -> tuple[dd.DataFrame, dd.DataFrame]:
    """Return a training frame and a test frame, with each row in exactly one of them.

    The split depends on the rows and the seed, and not on the partitions or the workers. Both
    frames keep the rows' index and order. Unless `group` is given, they are computed now and held
    by the workers, so that the data is read once.

    Args:
        frame: The rows to split.
        test: The share of the rows, or of the groups, that goes into the test frame.
        seed: Another seed gives another split.
        group: A column, such as a query or a customer, whose equal values stay together.
    """
    if not (isinstance(test, Real) and 0 < test < 1):
        raise HeteroError(f"`test` must be a share between 0 and 1, such as 0.2, not {test!r}.")
    if not isinstance(seed, Integral):
        raise HeteroError(f"`seed` must be a whole number, not {seed!r}.")
    given = InPlace.of(as_dask_frame(frame, "split_data"))
    frame = given.frame
    with given.computing():
        if group is not None:
            (group,) = find([group], dtypes_of(frame), "group")
            frames = _split(frame, functools.partial(_by_group, group, test, seed))
        else:
            # Persisting a bare Parquet read merges its partitions, but keeps the old `npartitions`.
            held = frame.map_partitions(
                _identity, meta=meta_of(frame), enforce_metadata=False
            ).persist()
            is_test_row = functools.partial(_by_content, test, seed)
            if is_repeatable(frame.expr):
                sizes = held.map_partitions(len, meta=(None, "int64")).compute().tolist()
                is_test_row = functools.partial(_by_position, np.cumsum([0, *sizes]), test, seed)
            # Persist now, because a later selection of partitions would renumber them.
            frames = [part.persist() for part in _split(held, is_test_row)]
    train, held_out = map(given.result, frames)
    return train, held_out


def shuffled(positions: Any, count: int, seed: int) -> Any:
    """Map positions through a seeded permutation of `range(count)`, without building all of it.

    >>> sorted(shuffled(np.arange(5), 5, seed=1).tolist())
    [0, 1, 2, 3, 4]
    """
    # A Feistel network permutes a power of four. Results beyond `count` are permuted again.
    bits = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    result, pending = positions.astype("uint64"), np.arange(len(positions))
    while len(pending):
        left, right = result[pending] >> bits, result[pending] & mask
        for step in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (mix(right ^ _salt(seed, step)) & mask)
        result[pending] = (left << bits) | right
        pending = pending[result[pending] >= count]
    return result


def _split(frame: dd.DataFrame, is_test_row: _RowChooser) -> list[dd.DataFrame]:
    options = {"meta": meta_of(frame), "enforce_metadata": False, "token": "split_data"}
    return [
        frame.map_partitions(_SelectRows(is_test_row, is_test), **options)
        for is_test in (False, True)
    ]


def _identity(partition: Any) -> Any:
    return partition


class _SelectRows:
    def __init__(self, is_test_row: _RowChooser, is_test: bool) -> None:
        self._is_test_row, self._is_test = is_test_row, is_test

    def __call__(self, partition: Any, partition_info: Any = None) -> Any:
        chosen = self._is_test_row(partition, partition_info["number"]) == self._is_test
        return partition.iloc[moved(np.flatnonzero(chosen), is_on_gpu(partition))]


def _by_position(starts: Any, test: float, seed: int, partition: Any, number: int) -> Any:
    count = int(starts[-1])
    wanted = min(max(round(count * test), 1), count - 1)
    return shuffled(starts[number] + np.arange(len(partition)), count, seed) < max(wanted, 0)


def _by_content(test: float, seed: int, partition: Any, number: int) -> Any:
    """Choose by a hash of each row, for frames whose row order varies, as it does after a shuffle.

    Equal rows are numbered, so that each of them gets its own draw.
    """
    rows = partition.to_pandas() if is_on_gpu(partition) else partition
    hashes = pd.util.hash_pandas_object(rows, index=False).to_numpy()
    repeats = pd.Series(hashes).groupby(hashes).cumcount().to_numpy("uint64")
    return _draw(hashes + mix(repeats), test, seed)


def _by_group(group: Hashable, test: float, seed: int, partition: Any, number: int) -> Any:
    return _draw(hash_values(partition[group], group, "group"), test, seed)


def _draw(hashes: Any, test: float, seed: int) -> Any:
    return mix(hashes ^ _salt(seed, 0)) < float(test) * 2.0**64


def _salt(seed: int, step: int) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(f"{seed} {step}".encode()).digest()[:8]))
