"""Splits a frame's rows at random, with the same result on every cluster.

The rows are chosen once. Each partition's choice goes into the task graph as one bit for each row,
in the order of the rows' hashes, beside a checksum of those hashes. A partition that Dask computes
again is therefore split as before, in whatever order its rows now come, or is found to differ.
"""

import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.data.hashing import hash_rows, hash_values, mix
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pinning import is_repeatable

_FEISTEL_ROUNDS = 6
# How many rows one task looks through for those that occur in several partitions.
_ROWS_PER_BUCKET = 2**23
_NOT_A_FRAME: dict[str, Any] = {"meta": (None, object), "enforce_metadata": False}


@task(cache_policy=NO_CACHE, persist_result=False)
@Builtin(computes_once=True)
def split_data(
    frame: Any, *, test: float = 0.2, seed: int = 0, group: Hashable | None = None
) -> tuple[dd.DataFrame, dd.DataFrame]:
    """Return a training frame and a test frame, with each row in exactly one of them.

    The split depends on the rows and the seed, and not on the partitions or the workers. Both
    frames keep the rows' index and order. They are computed now and held by the workers, so that
    the data is read once. If a worker is lost, they get the same rows again, or fail because a
    step before the split is not deterministic.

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
    if group is not None:
        (group,) = find([group], dtypes_of(frame), "group")
    same_columns = {"meta": meta_of(frame), "enforce_metadata": False}
    workers = _workers()
    with given.computing():
        # Persisting a bare Parquet read merges its partitions, but keeps the old `npartitions`.
        held = frame.map_partitions(_identity, **same_columns).persist()
        choices = _choose(held, test, seed, group, is_repeatable(frame.expr))
        if not workers <= _workers():
            _verify_from_source(frame, choices)
        each_choice = dd.from_map(_identity, choices, label="split_choice", **_NOT_A_FRAME)
        pairs = held.map_partitions(
            _split, each_choice, token="split_data", **_NOT_A_FRAME
        ).persist()
        halves = [
            pairs.map_partitions(operator.itemgetter(side), token=name, **same_columns).persist()
            for side, name in enumerate(("split_train", "split_test"))
        ]
    train, held_out = map(given.result, halves)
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


@dataclass(frozen=True)
class _Checksum:
    """Identifies the rows of a partition, in any order."""

    rows: int
    total: int

    @classmethod
    def of(cls, hashes: Any) -> "_Checksum":
        return cls(len(hashes), int(hashes.sum()))

    def verify(self, found: "_Checksum") -> None:
        if found != self:
            rows = "other values" if found.rows == self.rows else f"{found.rows:,}"
            raise HeteroError(
                f"A step before `split_data` is not deterministic. A partition of {self.rows:,} "
                f"rows was computed again, as happens when a worker is lost, and now has {rows}. "
                "Test rows could leak into training. Give each random step a seed, or write its "
                "result with `write_data` and read that."
            )


@dataclass(frozen=True)
class _Choice:
    """Which of a partition's rows are test rows: packed bits, in the order of `_sort_rows`."""

    checksum: _Checksum
    is_test: bytes


# A partition's checksum, and for each row in the order of `_sort_rows` what its draw is made from.
_Keys = tuple[_Checksum, Any]
# Distinct hashes in ascending order, and a number for each.
_Counts = tuple[Any, Any]


def _choose(
    held: dd.DataFrame, test: float, seed: int, group: Hashable | None, keeps_order: bool
) -> list[_Choice]:
    keys_of = functools.partial(_row_keys, group=group, by_position=keeps_order)
    keys = held.map_partitions(keys_of, token="split_keys", **_NOT_A_FRAME).persist().to_delayed()
    checksums = dask.compute(*(each[0] for each in keys))
    *starts, count = itertools.accumulate((each.rows for each in checksums), initial=0)
    draw: Callable[..., Any]
    arguments: Sequence[tuple[Any, ...]]
    if group is not None:
        draw, arguments = _draw, [()] * len(keys)
    elif keeps_order:
        draw, arguments = _draw_by_position, [(start, count) for start in starts]
    else:
        buckets = count // _ROWS_PER_BUCKET + 1
        earlier = [
            dask.delayed(_count_earlier)([dask.delayed(_count)(k, n, buckets) for k in keys])
            for n in range(buckets)
        ]
        draw, arguments = _draw_by_content, [(n, *earlier) for n in range(len(keys))]
    record = dask.delayed(functools.partial(_record, draw, test, seed))
    return list(
        dask.compute(
            *(record(k, c, *more) for k, c, more in zip(keys, checksums, arguments, strict=True))
        )
    )


def _workers() -> set[str]:
    context = current_context()
    return {worker.address for worker in context.workers()} if context else set()


def _verify_from_source(frame: dd.DataFrame, choices: Sequence[_Choice]) -> None:
    """Compute all partitions once more, because a worker was lost before they were first seen.

    If they share a step, such as a shuffle, some may come from its first run and some from its
    second. No single partition would show that.
    """
    again = frame.map_partitions(_checksum, token="split_checksum", **_NOT_A_FRAME).persist()
    for choice, found in zip(choices, dask.compute(*again.to_delayed()), strict=True):
        choice.checksum.verify(found)


def _checksum(partition: Any) -> _Checksum:
    return _Checksum.of(_sort_rows(partition)[0])


def _identity(value: Any) -> Any:
    return value


def _sort_rows(partition: Any) -> tuple[Any, Any]:
    """Return the rows' hashes in ascending order, and the position of the row of each."""
    rows = partition.to_pandas() if is_on_gpu(partition) else partition
    hashes, order = hash_rows(rows), np.arange(len(rows))
    # Equal rows go by their index. It is not hashed, because a merge numbers the rows anew.
    with suppress(TypeError):
        if not rows.index.is_monotonic_increasing:
            order = rows.index.argsort()
    order = order[np.argsort(hashes[order], kind="stable")]
    return hashes[order], order


def _row_keys(partition: Any, group: Hashable | None, by_position: bool) -> _Keys:
    hashes, order = _sort_rows(partition)
    if group is not None:
        return _Checksum.of(hashes), hash_values(partition[group], group, "group")[order]
    return _Checksum.of(hashes), order if by_position else hashes


def _record(
    draw: Callable[..., Any], test: float, seed: int, keys: _Keys, checksum: _Checksum, *more: Any
) -> _Choice:
    checksum.verify(keys[0])
    return _Choice(checksum, np.packbits(draw(keys[1], test, seed, *more)).tobytes())


def _split(partition: Any, choice: _Choice) -> tuple[Any, ...]:
    hashes, order = _sort_rows(partition)
    choice.checksum.verify(_Checksum.of(hashes))
    is_test = np.empty(len(order), bool)
    is_test[order] = np.unpackbits(np.frombuffer(choice.is_test, "uint8"), count=len(order))
    return tuple(
        partition.iloc[moved(np.flatnonzero(chosen), is_on_gpu(partition))]
        for chosen in (~is_test, is_test)
    )


def _draw_by_position(positions: Any, test: float, seed: int, start: int, count: int) -> Any:
    wanted = min(max(round(count * test), 1), count - 1)
    return shuffled(start + positions, count, seed) < max(wanted, 0)


def _draw_by_content(
    hashes: Any, test: float, seed: int, number: int, *buckets: Sequence[_Counts]
) -> Any:
    """Choose by a hash of each row, for frames whose row order varies, as it does after a shuffle.

    Equal rows are numbered through the whole frame, so that each of them gets its own draw.
    """
    repeats = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    for bucket in buckets:
        seen, counts = bucket[number]
        places = pd.Index(seen).get_indexer(hashes)
        repeats[places >= 0] += counts[places[places >= 0]]
    return _draw(hashes + mix(repeats.astype("uint64")), test, seed)


def _count(keys: _Keys, bucket: int, buckets: int) -> _Counts:
    hashes = keys[1]
    return np.unique(hashes[hashes % np.uint64(buckets) == bucket], return_counts=True)


def _count_earlier(partitions: Sequence[_Counts]) -> list[_Counts]:
    """For each partition, return its hashes that earlier ones have too, and how often they do."""
    hashes, counts = map(np.concatenate, zip(*partitions, strict=True))
    earlier = pd.Series(counts).groupby(hashes, sort=False).cumsum().to_numpy() - counts
    ends = np.cumsum([len(own) for own, _ in partitions])
    return [
        (own[before > 0], before[before > 0])
        for (own, _), before in zip(partitions, np.split(earlier, ends[:-1]), strict=True)
    ]


def _draw(hashes: Any, test: float, seed: int) -> Any:
    return mix(hashes ^ _salt(seed, 0)) < float(test) * 2.0**64


def _salt(seed: int, step: int) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(f"{seed} {step}".encode()).digest()[:8]))
