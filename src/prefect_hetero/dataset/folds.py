"""Divides packed rows into the folds of a cross-validation, and takes a fold's rows from them.

A partition's array `fold` has the number of the fold in which each row is held out. The earliest
rows of a division by time are held out in none, and have -1.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from distributed import get_worker

from prefect_hetero.data import fold_choices
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.data.times import Times
from prefect_hetero.dataset import checksums, disk, partitions
from prefect_hetero.dataset.dataset import Encoding
from prefect_hetero.dataset.partitions import FLOAT_ARRAYS, LABEL, Lifetime, Partition, Statistics
from prefect_hetero.execution.cache import cache

_BATCH_BYTES = 2**26


@dataclass(frozen=True)
class Folds:
    """How the rows are divided. At most one of `group`, `time` and `stratify` is set.

    Attributes:
        is_ranking: Whether the training takes the groups for queries.
    """

    count: int
    seed: int = 0
    group: Hashable | None = None
    time: Hashable | None = None
    stratify: bool = False
    is_ranking: bool = False

    def trains_on(self, number: int, folds: Any) -> Any:
        """Say which rows a fold trains on, given the folds in which they are held out."""
        return folds != number if self.time is None else folds < number


@dataclass(frozen=True)
class Division:
    """Chooses each row's fold from a key: its time, its group or the hash of its values.

    The choice is in the order of the keys, so a partition that Dask computes again in another
    order still gets the same folds.

    Attributes:
        rows: How many there are in all.
        times: The extremes of their times, in the type that those are compared in.
    """

    folds: Folds
    rows: int
    times: Times | None

    @classmethod
    def of(cls, folds: Folds, statistics: Statistics) -> "Division":
        return cls(folds, statistics.rows, statistics.times.get(folds.time))

    def choose(self, sorted_keys: Sequence[Any]) -> list[Any]:
        """Given each partition's delayed `sorted_keys`, return the delayed folds of those."""
        folds, keys = self.folds, [each[0] for each in sorted_keys]
        if self.times:
            first, last = self.times.keys(self.times.values.dtype).tolist()
            periods = fold_choices.periods_by_time(
                keys, self.rows, folds.count, (first, last), folds.time
            )
            return [each - 1 for each in periods]
        if folds.group is not None:
            return fold_choices.folds_by_group(
                keys, self.rows, folds.count, folds.seed, folds.group
            )
        classes = [each[1] for each in sorted_keys] if folds.stratify else None
        return fold_choices.folds_at_random(keys, classes, self.rows, folds.count, folds.seed)

    def keys_of(self, partition: Partition) -> Any:
        if self.times:
            return replace(self.times, values=partition["fold_key"]).keys(self.times.values.dtype)
        if self.folds.group is not None:
            return partition["fold_key"]
        hashes = checksums.row_hashes(disk.load(partition))
        disk.release_pages(partition)
        return hashes


def sorted_keys(partition: Partition, division: Division) -> tuple[Any, Any]:
    """Return a partition's keys in order, and for `stratify` the class of each."""
    keys = division.keys_of(partition)
    if not division.folds.stratify:
        return np.sort(keys), None
    order = np.argsort(keys)
    return keys[order], moved(partition["label"], False)[order].astype("int16")


def with_folds(partition: Partition, division: Division, chosen: Any) -> Partition:
    """Return the same arrays, with no copy, and `fold` beside them."""
    folds = np.empty(len(chosen), "int32")
    folds[np.argsort(division.keys_of(partition), kind="stable")] = chosen
    return partition | {"fold": folds}


def count_rows_by_fold(partition: Partition, by_class: bool) -> Counter[tuple[int, int]]:
    """Count the rows by their fold and their class, which is 0 for all without `by_class`."""
    labels = moved(partition["label"], False).astype("int64") if by_class else 0
    pairs, counts = np.unique(
        (partition["fold"].astype("int64") << 32) + labels, return_counts=True
    )
    return Counter(
        {divmod(p, 2**32): n for p, n in zip(pairs.tolist(), counts.tolist(), strict=True)}
    )


def survey_training_rows(partition: Partition, folds: Folds, number: int) -> Statistics:
    """Count the rows that a fold trains on, and find the categories that occur in them."""
    is_chosen, known = folds.trains_on(number, partition["fold"]), partition["statistics"]
    found = {key: np.zeros(len(v), bool) for key, v in known.levels.items() if key != LABEL}
    for rows in _batches(partition, is_chosen, list(found)) if found else ():
        for is_found, codes in zip(found.values(), moved(rows, False).T, strict=True):
            is_found[codes[codes == codes].astype("int32")] = True
    levels = {
        key: tuple(known.levels[key][code] for code in np.flatnonzero(is_found))
        for key, is_found in found.items()
    }
    statistics: Statistics = replace(
        known, rows=int(is_chosen.sum()), levels={**known.levels, **levels}
    )
    return statistics


def training_rows(partition: Partition, folds: Folds, number: int, encoding: Encoding) -> Partition:
    """Copy the rows that a fold trains on. The copy is on the GPU or on disk if they are."""
    chosen = np.flatnonzero(folds.trains_on(number, partition["fold"]))
    source = {name: partition[name] for name in (*FLOAT_ARRAYS, "statistics") if name in partition}
    if folds.is_ranking:
        source |= {"query": partition["query"], "qid": partition["qid"]}
    if is_on_gpu(source["data"]):
        cache.make_room(2 * source["data"].nbytes, True, get_worker())
        # Other work may have taken the room since it was measured.
        with suppress(MemoryError):
            return _copy(source, moved(chosen, True), encoding)
    rows = _copy(partitions.to_host(disk.load(source)), chosen, encoding)
    disk.release_pages(partition)
    return disk.store(rows) if disk.is_stored(partition) else disk.memory_map(rows)


def _copy(partition: Partition, chosen: Any, encoding: Encoding) -> Partition:
    rows = partitions.select_rows(partition, chosen)
    # The worker keeps the copy's bins for as long as this lives.
    rows["statistics"] = replace(rows["statistics"], lifetime=Lifetime())
    if "qid" in partition:
        rows |= {"query": partition["query"][moved(chosen, False)], "qid": partition["qid"][chosen]}
    return partitions.reencode(rows, encoding.order, encoding.levels)


def held_out_features(partition: Partition, number: int, encoding: Encoding) -> Iterator[Any]:
    """Yield the features of a fold's held-out rows in batches. An unseen category is missing."""
    levels = {key: each for key, each in encoding.levels.items() if key != LABEL}
    for rows in _batches(partition, partition["fold"] == number):
        batch = {"data": rows, "statistics": partition["statistics"]}
        yield partitions.reencode(batch, encoding.order, levels)["data"]


def held_out_values(partition: Partition, number: int, name: str) -> Any:
    """Return the "label" or "weight" of a fold's held-out rows, as float64 on the host."""
    is_chosen = partition["fold"] == number
    if (values := partition.get(f"exact_{name}", partition.get(name))) is None:
        return np.ones(is_chosen.sum())
    return moved(values, False)[is_chosen].astype("float64", copy=False)


def _batches(
    partition: Partition, is_chosen: Any, columns: list[int] | None = None
) -> Iterator[Any]:
    """Yield copies of the chosen rows, reading only so many at once from a disk."""
    table = partition["data"]
    step = max(_BATCH_BYTES // (4 * table.shape[1]), 1)
    for start in range(0, len(table), step):
        if len(places := np.flatnonzero(is_chosen[start : start + step])):
            rows = table[start : start + step]
            rows = rows if columns is None else rows[:, moved(np.array(columns), is_on_gpu(rows))]
            yield rows[moved(places, is_on_gpu(rows))]
    disk.release_pages(partition)
