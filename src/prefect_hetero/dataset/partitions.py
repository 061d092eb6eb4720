"""Partitions of float32 rows, and how they are sliced, joined and re-encoded. No I/O.

A partition is a dict of arrays, under the names that `xgboost.dask` expects, and its `statistics`.
For ranking it also has `query`, a hash of each row's group, which always stays in host memory.
So do the `FOLD_ARRAYS` of a cross-validation.
"""

import bisect
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_hetero.data.devices import arrays_for, is_on_gpu, moved, put
from prefect_hetero.data.times import Times, merge_extremes
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.categories import Levels

Partition = dict[str, Any]

FLOAT_ARRAYS = ("data", "label", "weight", "base_margin")
# Each row's time or the hash of its group, its fold, and its label and weight as float64.
FOLD_ARRAYS = ("fold_key", "fold", "exact_label", "exact_weight")
# The label's key in `Statistics.levels`. A feature's key is its position.
LABEL = -1


class Lifetime:
    """Lives in a process for as long as some rows do, even if they are moved or re-encoded."""


@dataclass(frozen=True)
class Statistics:
    """What was measured while some rows were packed.

    Attributes:
        labels: The label's distinct values, or None if they cannot serve as class numbers.
        integer_labels: Whether all labels are whole numbers.
        imprecise: The integer columns in which conversion to float32 has changed a value.
        levels: The values that the codes of each text or categorical column stand for.
        feature_sums: The sum of each feature. Only rows with no label have it.
        checksum: Of the source partition that the rows are, or are a slice of.
        times: The extremes of the time column of a cross-validation, by its name.
    """

    rows: int = 0
    labels: frozenset[int] | None = frozenset()
    min_label: float = math.inf
    max_label: float = -math.inf
    integer_labels: bool = True
    imprecise: frozenset[str] = frozenset()
    levels: Mapping[int, Levels] = field(default_factory=dict)
    feature_sums: tuple[float, ...] = ()
    checksum: str = ""
    lifetime: Lifetime = field(default_factory=Lifetime, compare=False, repr=False)
    times: Mapping[Hashable, Times] = field(default_factory=dict, compare=False)

    @classmethod
    def combine(cls, many: Sequence["Statistics"]) -> "Statistics":
        labels = [each.labels for each in many if each.labels is not None]
        return cls(
            sum(each.rows for each in many),
            frozenset[int]().union(*labels) if len(labels) == len(many) else None,
            min(each.min_label for each in many),
            max(each.max_label for each in many),
            all(each.integer_labels for each in many),
            frozenset[str]().union(*(each.imprecise for each in many)),
            {key: categories.merge([each.levels[key] for each in many]) for key in many[0].levels},
            tuple(np.sum([each.feature_sums for each in many], axis=0).tolist()),
            times={
                name: merge_extremes([each.times[name] for each in many if each.times], name)
                for name in {name for each in many for name in each.times}
            },
        )

    @property
    def feature_means(self) -> NDArray[np.float32]:
        return np.asarray(np.array(self.feature_sums) / max(self.rows, 1), "float32")


def statistics_of(partition: Partition) -> Statistics:
    statistics: Statistics = partition["statistics"]
    return statistics


def even_sizes(total: int, count: int) -> list[int]:
    """Split a number into `count` nearly equal ones.

    >>> even_sizes(8, 3)
    [3, 3, 2]
    """
    return [total // count + (index < total % count) for index in range(count)]


def repartition_spans(old: Sequence[int], new: Sequence[int]) -> list[list[tuple[int, int, int]]]:
    """Locate the rows of each new partition in the old ones. Both are given by their sizes.

    A span is the index of an old partition, and the start and stop of some rows in it.

    >>> repartition_spans([3, 0, 2], [2, 3])
    [[(0, 0, 2)], [(0, 2, 3), (2, 0, 2)]]
    """
    edges, layout = [0, *itertools.accumulate(old)], []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(new)]):
        touched = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        spans = [(i, max(start - edges[i], 0), min(stop - edges[i], old[i])) for i in touched]
        layout.append([span for span in spans if span[1] < span[2]])
    return layout


def arrange_for_slicing(
    partition: Partition, hashes: NDArray[np.uint64], workers: int
) -> Partition:
    """Reorder the rows so that each slice of `worker_bounds` is a sample stratified by the label.

    XGBoost averages some results over its workers, such as a leaf's quantile, which is right only
    if each has a fair sample. The new order follows from the rows' `hashes` and not from the old
    order, so a slice has the same rows if the partition is computed again in another order.
    """
    order = np.lexsort((hashes, moved(partition["label"], False)))
    order = np.concatenate([order[position::workers] for position in range(workers)])
    return select_rows(partition, moved(order, is_on_gpu(partition["data"])))


def select_rows(partition: Partition, rows: Any) -> Partition:
    arrays = {name: partition[name][rows] for name in FLOAT_ARRAYS if name in partition}
    arrays |= {
        name: partition[name][moved(rows, False)] for name in FOLD_ARRAYS if name in partition
    }
    return arrays | {"statistics": replace(partition["statistics"], rows=len(arrays["data"]))}


def worker_bounds(rows: int, index: int, worker: int, workers: int) -> tuple[int, int]:
    """Return the start and stop of the rows of partition `index` that go to one worker.

    Every partition is divided among all workers, so that no row counts are needed beforehand.
    The remainder goes to a different worker each time.

    >>> [worker_bounds(5, index=1, worker=worker, workers=3) for worker in range(3)]
    [(4, 5), (0, 2), (2, 4)]
    """
    position = (worker - index) % workers
    size, remainder = divmod(rows, workers)
    start = position * size + min(position, remainder)
    return start, start + size + (position < remainder)


def slice_for_worker(partition: Partition, index: int, worker: int, workers: int) -> Partition:
    """Return one worker's rows. All rows of a query go to the same worker, from every partition."""
    if "query" not in partition:
        bounds = worker_bounds(len(partition["data"]), index, worker, workers)
        return select_rows(partition, slice(*bounds))
    rows = np.flatnonzero(partition["query"] % np.uint64(workers) == worker)
    selected = select_rows(partition, moved(rows, is_on_gpu(partition["data"])))
    return selected | {"query": partition["query"][rows]}


def join(partitions: Sequence[Partition], on_gpu: bool) -> Partition:
    """Concatenate partitions, with one set of category codes and each query's rows together."""
    first, xp = partitions[0], arrays_for(on_gpu)
    is_sorted = "query" not in first or "qid" in first
    if len(partitions) == 1 and is_sorted and is_on_gpu(first["data"]) == on_gpu:
        return first
    total = Statistics.combine([each["statistics"] for each in partitions])
    names = [name for name in FLOAT_ARRAYS if name in first]
    joined = {name: xp.empty((total.rows, *first[name].shape[1:]), "float32") for name in names}
    positions, order = None, None
    if "query" in first:
        queries = np.concatenate([each["query"] for each in partitions])
        order = np.argsort(queries, kind="stable")
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        joined["query"] = queries[order]
        joined["qid"] = xp.asarray(np.cumsum(_query_starts(joined["query"]), dtype="int64") - 1)
    start, filled = 0, [each for each in partitions if len(each["data"])]
    for name in first.keys() & FOLD_ARRAYS:
        values = np.concatenate([each[name] for each in filled or [first]])
        joined[name] = values if order is None else values[order]
    for partition in filled:
        stop = start + len(partition["data"])
        rows = slice(start, stop) if positions is None else xp.asarray(positions[start:stop])
        for name in names:
            put(joined[name], rows, partition[name])
        for key, levels in partition["statistics"].levels.items():
            if levels != total.levels[key]:
                codes = _column(joined, key)
                codes[rows] = categories.translate(codes[rows], levels, total.levels[key])
        start = stop
    return joined | {"statistics": total}


def join_features(partitions: Sequence[Partition], on_gpu: bool) -> Any:
    """Copy the features of partitions, whether in memory or on disk, into one new array."""
    arrays, start = [partition["data"] for partition in partitions], 0
    joined = arrays_for(on_gpu).empty((sum(map(len, arrays)), arrays[0].shape[1]), "float32")
    for array in arrays:
        put(joined, slice(start, start := start + len(array)), array[:])
    return joined


def to_host(partition: Partition) -> Partition:
    return {name: moved(x, False) if is_on_gpu(x) else x for name, x in partition.items()}


def batch_bounds(partition: Partition, batch_rows: int) -> list[slice]:
    """Divide a partition into batches of about `batch_rows` rows, without splitting a query.

    >>> batch_bounds({"data": np.zeros(5), "query": np.array([7, 7, 7, 8, 9])}, 2)
    [slice(0, 3, None), slice(3, 4, None), slice(4, 5, None)]
    """
    rows = len(partition["data"])
    bounds = np.arange(batch_rows, rows, batch_rows)
    if "query" in partition:
        starts = np.append(np.flatnonzero(_query_starts(partition["query"])), rows)
        bounds = starts[np.searchsorted(starts, bounds)]
    stops = sorted({*bounds.tolist(), rows})
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def reencode(partition: Partition, order: Sequence[int], levels: Mapping[int, Levels]) -> Partition:
    """Return the features in this order, coded by these levels. Only what changes is copied."""
    xp, old = arrays_for(is_on_gpu(partition["data"])), partition["statistics"].levels
    new = partition | {"statistics": replace(partition["statistics"], levels=levels)}
    if list(order) != list(range(partition["data"].shape[1])):
        new["data"] = xp.take(partition["data"], xp.asarray(order), axis=1)
    for key, wanted in levels.items():
        if (current := old.get(key if key == LABEL else order[key])) != wanted:
            name = "label" if key == LABEL else "data"
            if new[name] is partition[name]:
                new[name] = partition[name].copy()
            codes = _column(new, key)
            codes[:] = categories.translate(codes, current, wanted)
    if LABEL in levels and (new["label"] != new["label"]).any():
        value = float(partition["label"][new["label"] != new["label"]][0])
        raise HeteroError(
            f"The label {value:g} is not among the classes that are trained on. Drop those rows."
        )
    return new


def query_weights(partition: Partition) -> Any:
    """Return one weight for each query. Raise if the rows of a query have different weights."""
    starts, on_gpu = _query_starts(partition["query"]), is_on_gpu(partition["weight"])
    weights = partition["weight"][moved(starts, on_gpu)]
    if (weights[moved(np.cumsum(starts) - 1, on_gpu)] != partition["weight"]).any():
        raise HeteroError(
            "In ranking, a weight belongs to a whole query, but the rows of one query have "
            "different weights. Give them the same, or leave `weight` out."
        )
    return weights


def _column(partition: Partition, key: int) -> Any:
    return partition["label"] if key == LABEL else partition["data"][:, key]


def _query_starts(queries: Any) -> Any:
    starts = np.ones(len(queries), bool)
    starts[1:] = queries[1:] != queries[:-1]
    return starts
