"""Chooses the same share of each class as the test rows."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd

from prefect_hetero.data.columns import listed
from prefect_hetero.data.ranks import Cuts, counter, find_cuts, reduced
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.errors import HeteroError

MOST_CLASSES = 10_000
# A row's key is the number of its class, followed by this many random bits.
_DRAW_BITS = 64 - MOST_CLASSES.bit_length()


@dataclass(frozen=True)
class Classes:
    """A partition's distinct classes, with None for a missing value, and each row's place there."""

    distinct: list[Hashable]
    places: Any


def classes_of(column: pd.Series, name: Hashable) -> Classes:
    """Read a partition's column as Python values, which are equal whatever its dtype is."""
    try:
        places, found = pd.factorize(column, use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        raise HeteroError(
            f"`stratify` needs one class for each row, but {name!r} has values such as lists. "
            "Make a column of text or numbers from it first."
        ) from None
    _check_count(len(found), name)
    distinct = [None if pd.isna(value) is True else value for value in found.tolist()]
    return Classes(distinct, places.astype("uint16"))


def choose_per_class(
    classes: Sequence[Any], draws: Sequence[Any], test: float, name: Hashable
) -> list[Any]:
    """Given each partition's delayed `Classes` and random 64-bit draws, return masks of test rows.

    They are the rows that have the smallest draws of their class.
    """
    counts = reduced(partial(_add, name=name), [dask.delayed(_count)(each) for each in classes])
    sizes = np.array(list(counts.values()), "int64")
    # A model cannot predict a class that it has never seen, so one row always stays.
    wanted = np.minimum(np.rint(sizes * test).astype("int64"), sizes - 1)
    if not wanted.any():
        raise HeteroError(
            f"No class of {name!r} has enough rows to give {test:.1%} of them to the test set: the "
            f"largest of its {len(sizes):,} classes has {sizes.max():,}. Stratify by a column with "
            "fewer values, such as bins of this one, or leave `stratify` out."
        )
    numbers = dask.delayed(partial(_number, list(counts)))()
    keys = [dask.delayed(_keys)(*pair, numbers) for pair in zip(classes, draws, strict=True)]
    keys = list(dask.persist(*keys))
    ends, lowest = sizes.cumsum(), np.arange(len(sizes), dtype="uint64") << np.uint64(_DRAW_BITS)
    starts = ends - sizes
    cuts = find_cuts(counter(keys), starts + wanted, Cuts(lowest, starts, ends), _DRAW_BITS)
    _log(name, counts, cuts.below - starts)
    shared = dask.delayed(cuts.keys, traverse=False)
    return [dask.delayed(_is_below_cut)(each, shared) for each in keys]


def _check_count(classes: int, name: Hashable) -> None:
    if classes > MOST_CLASSES:
        raise HeteroError(
            f"`stratify` takes at most {MOST_CLASSES:,} classes, but {name!r} has at least "
            f"{classes:,} different values. Stratify by bins of it, or leave `stratify` out."
        )


def _count(classes: Classes) -> Counter[Hashable]:
    counts: Counter[Hashable] = Counter()
    for value, rows in zip(classes.distinct, np.bincount(classes.places).tolist(), strict=True):
        counts[value] += rows
    return counts


def _add(counts: Sequence[Counter[Hashable]], name: Hashable) -> Counter[Hashable]:
    total = sum(counts, Counter[Hashable]())
    _check_count(len(total), name)
    return total


def _number(classes: Sequence[Hashable]) -> dict[Hashable, int]:
    return {value: number for number, value in enumerate(classes)}


def _keys(classes: Classes, draws: Any, numbers: Mapping[Hashable, int]) -> Any:
    own = np.array([numbers[value] for value in classes.distinct], "uint64")[classes.places]
    return (own << np.uint64(_DRAW_BITS)) | (draws >> np.uint64(64 - _DRAW_BITS))


def _is_below_cut(keys: Any, cuts: Any) -> Any:
    return keys < cuts[keys >> np.uint64(_DRAW_BITS)]


def _log(name: Hashable, counts: Counter[Hashable], chosen: Any) -> None:
    rows, count = int(chosen.sum()), counts.total()
    missing = f" The {counts[None]:,} rows that lack it count as a class." * (None in counts)
    log_notice(
        f"The test set has {rows:,} of {count:,} rows, or {rows / count:.1%}, taken from each of "
        f"the {len(counts):,} classes of {name!r} in proportion.{missing}"
    )
    if rare := sorted(str(value) for value, n in zip(counts, chosen, strict=True) if not n):
        warn(f"These classes of {name!r} are too rare to have a test row: {listed(rare)}.")
