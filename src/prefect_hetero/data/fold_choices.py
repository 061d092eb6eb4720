"""Chooses each row's fold from 64-bit keys, whatever their order and partitions.

Each function takes a delayed array of sorted keys for each partition, and returns a delayed array
of their folds. Only counts leave the workers.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import dask
import numpy as np

from prefect_hetero.data.ranks import Cuts, counter, find_cuts, reduced
from prefect_hetero.data.split_at_random import draw, identify_by_content
from prefect_hetero.errors import HeteroError

# A row's key is the number of its class, followed by this many random bits.
_DRAW_BITS = 54
_CLASSES = 2 ** (64 - _DRAW_BITS)
# How many rows one task looks through for distinct keys.
_ROWS_PER_BUCKET = 2**23


def folds_at_random(
    hashes: Sequence[Any], classes: Sequence[Any] | None, rows: int, folds: int, seed: int
) -> list[Any]:
    """Divide the rows evenly, and with their `classes` as numbers, also those of each class.

    Equal rows each get a draw of their own, as they would in a shuffle.
    """
    if rows < folds:
        raise HeteroError(
            f"{folds:,} folds need at least as many rows, but the data has {rows:,}. Use fewer "
            "folds, or check any filter before this step."
        )
    sizes = np.array([rows])
    if classes is not None:
        counts = [dask.delayed(np.bincount)(each, minlength=_CLASSES) for each in classes]
        sizes = np.trim_zeros(reduced(sum, counts), "b")
    pairs = zip(identify_by_content(hashes, rows), classes or [0] * len(hashes), strict=True)
    keys = dask.persist(*(dask.delayed(_random_keys)(*pair, seed) for pair in pairs))
    lowest = np.arange(len(sizes), dtype="uint64") << np.uint64(_DRAW_BITS)
    ends = sizes.cumsum()
    starts = ends - sizes
    ranks = starts[:, None] + fold_sizes(sizes, folds).cumsum(axis=1)[:, :-1]
    widest = Cuts(*(np.repeat(each, folds - 1) for each in (lowest, starts, ends)))
    cuts = find_cuts(counter(keys), ranks.ravel(), widest, _DRAW_BITS)
    # With each class's lowest key, every class has as many cuts as there are folds.
    edges = np.column_stack([lowest, cuts.keys.reshape(ranks.shape)]).ravel()
    return [(each - 1) % folds for each in _cut(keys, edges)]


def fold_sizes(sizes: Any, folds: int) -> Any:
    """Return each class's rows in each fold. One class's remainder goes on where the last ended.

    >>> fold_sizes(np.array([7, 2]), 3).tolist()
    [[3, 2, 2], [0, 1, 1]]
    """
    totals = (np.cumsum([0, *sizes])[:, None] + np.arange(folds)[::-1]) // folds
    return np.diff(totals, axis=0)


def folds_by_group(
    hashes: Sequence[Any], rows: int, folds: int, seed: int, name: Hashable
) -> list[Any]:
    """Divide the groups evenly, given the hash of each row's group."""
    draws = dask.persist(*(dask.delayed(draw)(each, seed) for each in hashes))
    distinct, count = _distinct(draws, rows)
    if count < folds:
        raise HeteroError(
            f"{folds:,} folds need at least as many groups, but {name!r} has {count:,}. Use fewer "
            "folds, or a column with more values."
        )
    ranks = fold_sizes([count], folds)[0].cumsum()[:-1]
    return _cut(draws, _cuts_at(distinct, ranks, count).keys)


def periods_by_time(
    times: Sequence[Any], rows: int, folds: int, ends: tuple[int, int], name: Hashable
) -> list[Any]:
    """Number `folds + 1` periods with about as many rows each. Equal times are in one period.

    `ends` are the first and the last of the times.
    """
    ranks = period_starts(rows, folds)
    cuts = _cuts_at(times, ranks, rows, ends) if rows > folds else None
    if cuts:
        # Where equal times span a rank, the cut moves to the nearer end of their run.
        is_after = (cuts.below < ranks) & (cuts.through - ranks <= ranks - cuts.below)
        starts = np.where(is_after, cuts.through, cuts.below)
        if np.diff([0, *starts, rows]).all():
            return _cut(times, cuts.keys + is_after.astype("uint64"))
    # Some time has more rows than a period should, so each period gets as many different times.
    distinct, count = _distinct(times, rows)
    if count <= folds:
        raise HeteroError(
            f"{folds:,} folds by time need at least {folds + 1:,} different times, as the earliest "
            f"rows are only trained on, but {name!r} has {count:,}. Use fewer folds, a longer "
            "period or a finer column."
        )
    return _cut(times, _cuts_at(distinct, period_starts(count, folds), count, ends).keys)


def period_starts(count: int, folds: int) -> Any:
    """Return the rank at which each fold's held-out period starts, as `TimeSeriesSplit` does.

    >>> period_starts(11, 2).tolist()
    [5, 8]
    """
    return count - count // (folds + 1) * np.arange(folds, 0, -1)


def _random_keys(identities: Any, classes: Any, seed: int) -> Any:
    draws = draw(identities, seed) >> np.uint64(64 - _DRAW_BITS)
    return (np.asarray(classes, "uint64") << np.uint64(_DRAW_BITS)) | draws


def _cuts_at(
    keys: Sequence[Any], ranks: Any, count: int, ends: tuple[int, int] = (0, 2**64 - 1)
) -> Cuts:
    bits = (ends[0] ^ ends[1]).bit_length()
    widest = Cuts(*([each] * len(ranks) for each in (ends[0] >> bits << bits, 0, count)))
    return find_cuts(counter(keys), ranks, widest, bits)


def _cut(keys: Sequence[Any], edges: Any) -> list[Any]:
    """Return how many of the edges each key has reached."""
    shared = dask.delayed(edges, traverse=False)
    return [dask.delayed(np.searchsorted)(shared, each, "right") for each in keys]


def _distinct(keys: Sequence[Any], rows: int) -> tuple[Sequence[Any], int]:
    """Return delayed arrays that together have each key once, and how many that is."""
    count = rows // _ROWS_PER_BUCKET + 1
    buckets = dask.persist(
        *(
            dask.delayed(_union)([dask.delayed(_bucket)(each, n, count) for each in keys])
            for n in range(count)
        )
    )
    return buckets, reduced(sum, [dask.delayed(len)(each) for each in buckets])


def _bucket(keys: Any, number: int, count: int) -> Any:
    # Times are often multiples of a round number, so they are scrambled first.
    return np.unique(keys[draw(keys, 0) % np.uint64(count) == number])


def _union(arrays: Sequence[Any]) -> Any:
    return np.unique(np.concatenate(arrays))
