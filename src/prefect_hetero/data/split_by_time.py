"""Chooses the latest rows as the test rows."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

import dask
import numpy as np

from prefect_hetero.data.ranks import Cuts, counter, find_cuts
from prefect_hetero.data.times import Times, common_dtype
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError


def choose_latest(times: Sequence[Any], count: int, test: float, name: Hashable) -> list[Any]:
    """Given each partition's delayed `Times`, return delayed masks of its test rows."""
    extremes = _extremes(times)
    dtype = common_dtype(extremes, name)
    ends = np.concatenate([each.keys(dtype) for each in extremes])
    first, last = int(ends.min()), int(ends.max())
    if first == last:
        raise HeteroError(
            f"A split by time needs at least two different times, but {name!r} is "
            f"{extremes[0].earliest()} in every row. Read a longer period, or use a finer column."
        )
    keys = [dask.delayed(Times.keys)(each, dtype) for each in times]
    bits, wanted = (first ^ last).bit_length(), count * (1 - test)
    rank = min(max(round(wanted), 1), count - 1)
    cuts = find_cuts(counter(keys), [rank], Cuts([first >> bits << bits], [0], [count]), bits)
    cut, earlier, through = int(cuts.keys[0]), int(cuts.below[0]), int(cuts.through[0])
    if earlier < rank and _ties_go_to_training(wanted, earlier, through, count):
        cut, earlier = cut + 1, through
    masks = [each >= np.uint64(cut) for each in keys]
    later = _extremes([dask.delayed(_select)(*pair) for pair in zip(times, masks, strict=True)])
    start = min(later, key=lambda each: each.keys(dtype)[0])
    _log(name, start.earliest(), count - earlier, count, test)
    return masks


def _ties_go_to_training(wanted: float, below: int, through: int, count: int) -> bool:
    """Choose the nearer end of the run of equal times at the cut, but leave neither side empty."""
    return below == 0 or (through < count and through - wanted <= wanted - below)


def _extremes(times: Sequence[Any]) -> list[Times]:
    found = dask.compute(*map(dask.delayed(Times.extremes), times))
    return [each for each in found if len(each.values)]


def _select(times: Times, mask: Any) -> Times:
    return Times(times.values[mask], times.kind)


def _log(name: Hashable, start: str, rows: int, count: int, test: float) -> None:
    text = (
        f"The test set has the rows whose {name!r} is {start} or later: {rows:,} of {count:,}, "
        f"or {rows / count:.1%}."
    )
    if abs(rows - count * test) <= max(1, count * min(test, 1 - test) / 2):
        log_notice(text)
    else:
        reason = f"That is the nearest to {test:.1%} that keeps rows with equal times together."
        log_notice(f"{text} {reason}", logging.WARNING)
