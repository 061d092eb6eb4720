"""Seeded random draws for rows, which do not depend on how the rows are partitioned."""

import hashlib
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
import pandas as pd

from prefect_hetero.data.hashing import mix

_FEISTEL_ROUNDS = 6
# How many rows one task looks through for those that occur in several partitions.
_ROWS_PER_BUCKET = 2**23
# Distinct hashes in ascending order, and a number for each.
_Counts = tuple[Any, Any]


def draw(identities: Any, seed: int) -> Any:
    """Return a random 64-bit integer for each identity. Distinct ones get distinct draws."""
    return mix(identities.astype("uint64", copy=False) ^ _salt(seed, 0))


def choose_by_chance(identities: Any, test: float, seed: int) -> Any:
    """Choose each identity with the probability `test`."""
    return draw(identities, seed) < float(test) * 2.0**64


def choose_exactly(positions: Any, count: int, test: float, seed: int) -> Any:
    """Say which of these positions are among the share `test` of `range(count)` that is chosen."""
    wanted = min(max(round(count * test), 1), count - 1)
    return shuffled(positions, count, seed) < max(wanted, 0)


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


def identify_by_content(hashes: Sequence[Any], count: int) -> list[Any]:
    """Identify rows whose order varies, as after a shuffle, by each partition's sorted hashes.

    Equal rows are numbered through the whole frame, so that each of them gets its own draw. The
    hashes and the results are delayed.
    """
    buckets = count // _ROWS_PER_BUCKET + 1
    earlier = [
        dask.delayed(_count_earlier)([dask.delayed(_count)(each, n, buckets) for each in hashes])
        for n in range(buckets)
    ]
    return [dask.delayed(_identify)(each, n, *earlier) for n, each in enumerate(hashes)]


def _identify(hashes: Any, number: int, *buckets: Sequence[_Counts]) -> Any:
    repeats = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    for bucket in buckets:
        seen, counts = bucket[number]
        places = pd.Index(seen).get_indexer(hashes)
        repeats[places >= 0] += counts[places[places >= 0]]
    return hashes + mix(repeats.astype("uint64"))


def _count(hashes: Any, bucket: int, buckets: int) -> _Counts:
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


def _salt(seed: int, step: int) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(f"{seed} {step}".encode()).digest()[:8]))
