"""Finds exact ranks among 64-bit keys that stay in their partitions, by radix selection.

Each round counts the keys below some edges, which settles a few more of the leading bits. Only
counts leave the workers, and the answer does not depend on how the keys are partitioned.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np

# A round has about 2**12 edges in all, but at least 2**4 for each rank that is still open.
_MOST_BITS, _FEWEST_BITS = 12, 4
_FAN_IN = 16


@dataclass(frozen=True)
class Cuts:
    """For each rank, a key that has that many keys below it, unless equal keys span the rank.

    Attributes:
        keys: Where to cut. If equal keys span the rank, this is their value.
        below: How many keys are smaller than that.
        through: If equal keys span the rank, how many are smaller than or equal to them.
    """

    keys: Any
    below: Any
    through: Any


def find_cuts(
    count_below: Callable[[Any], Any], ranks: Any, widest: Cuts, unknown_bits: int
) -> Cuts:
    """Narrow down ranges of `2**unknown_bits` keys, which start at `widest.keys`, to the ranks.

    >>> keys = np.array([3, 5, 5, 5, 9], "uint64")
    >>> cuts = find_cuts(keys.searchsorted, [2], Cuts([0], [0], [5]), unknown_bits=64)
    >>> cuts.keys.tolist(), cuts.below.tolist(), cuts.through.tolist()
    ([5], [1], [4])
    """
    ranks, keys = np.array(ranks, "int64"), np.array(widest.keys, "uint64")
    below, through = np.array(widest.below, "int64"), np.array(widest.through, "int64")
    while unknown_bits and len(pending := np.flatnonzero(below < ranks)):
        bits = min(unknown_bits, max(_MOST_BITS + 1 - len(pending).bit_length(), _FEWEST_BITS))
        unknown_bits -= bits
        edges = keys[pending, None] + (np.arange(2**bits, dtype="u8") << np.uint64(unknown_bits))
        counts = count_below(edges)
        last = (counts <= ranks[pending, None]).sum(axis=1) - 1
        rows = np.arange(len(pending))
        keys[pending], below[pending] = edges[rows, last], counts[rows, last]
        through[pending] = np.column_stack([counts, through[pending]])[rows, last + 1]
    return Cuts(keys, below, through)


def counter(keys: Sequence[Any]) -> Callable[[Any], Any]:
    """Sort each delayed array of keys once, and return the `count_below` of all of them."""
    held = dask.persist(*map(dask.delayed(np.sort), keys))

    def count_below(edges: Any) -> Any:
        shared = dask.delayed(edges, traverse=False)
        return reduced(sum, [dask.delayed(np.searchsorted)(each, shared) for each in held])

    return count_below


def reduced(combine: Callable[[list[Any]], Any], values: Sequence[Any]) -> Any:
    """Compute delayed values and combine them in a tree, so that no task needs all of them."""
    while len(values) > 1:
        starts = range(0, len(values), _FAN_IN)
        values = [dask.delayed(combine)(list(values[n : n + _FAN_IN])) for n in starts]
    return values[0].compute()
