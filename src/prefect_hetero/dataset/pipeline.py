"""Reads and packs a frame's partitions, no further ahead than the GPU workers can receive them.

Dask queues root tasks by itself, but not those that are restricted to a pool.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import dask.dataframe as dd
from dask.core import get_dependencies
from dask.typing import Key
from distributed import Client, Future, futures_of

from prefect_hetero._compat.handover import annotation_handed_over
from prefect_hetero.clusters.adaptive.requests import limits_of
from prefect_hetero.data.loading import without_pandas
from prefect_hetero.dataset import checksums, packing
from prefect_hetero.dataset.partitions import Partition, arrange_for_slicing
from prefect_hetero.dataset.transfer import shareable
from prefect_hetero.models.columns import Columns
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pinning import is_repeatable
from prefect_hetero.placement.pools import CPU_MARKER

T = TypeVar("T")
Graph = dict[Key, Any]

# One running partition and one queued partition keep a thread busy.
_PREFETCH_PER_THREAD = 2
_OBJECTS = {"meta": (None, object), "enforce_metadata": False, "clear_divisions": True}


class PackingPipeline:
    """Packs in the frame's own pool, where packing fuses with the read and skips unused columns.

    Args:
        context: The context of the pool that the frame belongs to.
        workers: How many GPU workers each packed partition will be sliced for.

    Attributes:
        started: The partitions that are packed or being packed, and have not been taken.
        nbytes: The packed size of all partitions, if that is known beforehand.
        total: The number of partitions.
        shares_steps: Whether several partitions may come from one task, or from persisted data.
    """

    def __init__(
        self, frame: dd.DataFrame, columns: Columns, context: PlacementContext, workers: int
    ) -> None:
        self.context, self.columns = context, columns
        source, rows = without_pandas(frame, columns.all) or (frame[columns.all], None)
        self.nbytes = None if rows is None else 4 * rows * len(columns.all)
        self._source = source
        with context.entered():
            packed = source.map_partitions(
                pack_for_workers, columns, workers, **_OBJECTS
            ).optimize()
            self._unstarted = deque(independent_graphs(packed))
            self.started = [] if self._unstarted else persist_partitions(packed, context.client)
        self.total, self.shares_steps = len(self), not self._unstarted
        limits = limits_of(context, "cpu") if CPU_MARKER in context.annotation.pool else None
        self._max_threads = limits.maximum * limits.workers * limits.slots if limits else 0
        self.start(self.prefetch_count())

    def __len__(self) -> int:
        return len(self.started) + len(self._unstarted)

    def prefetch_count(self) -> int:
        """Return how many partitions keep the pool busy, or make it grow to its maximum."""
        if not self._unstarted:
            return self.total
        workers = self.context.workers(self.context.annotation.pool)
        return _PREFETCH_PER_THREAD * max(sum(w.threads for w in workers), self._max_threads, 1)

    def start(self, count: int) -> None:
        """Submit partitions until `count` of them are started and not yet taken."""
        priority = len(self._unstarted) / self.total - 1
        missing = min(count, len(self)) - len(self.started)
        if batch := [self._unstarted.popleft() for _ in range(missing)]:
            graph = {key: node for _, own in batch for key, node in own.items()}
            keys = [key for key, _ in batch]
            with self.context.entered():
                self.started += self.context.client.get(graph, keys, sync=False, priority=priority)

    def take(self, count: int) -> list[Future[Partition]]:
        """Return the next partitions. Dask frees each one when the caller drops its future."""
        self.start(count)
        taken, self.started = self.started[:count], self.started[count:]
        return taken

    def checksums_again(self) -> list[str]:
        return compute_each(self._source, self.context, _checksum, self.columns)


def compute_each(
    frame: dd.DataFrame, context: PlacementContext, function: Callable[..., T], *args: Any
) -> list[T]:
    """Return a function's result for each partition."""
    with context.entered():
        results = frame.map_partitions(function, *args, **_OBJECTS).optimize()
        gathered: list[T] = context.client.gather(persist_partitions(results, context.client))
    return gathered


def _checksum(rows: Any, columns: Columns) -> str:
    partition = packing.pack(rows, columns)
    return checksums.of_rows(partition, checksums.row_hashes(partition))


def pack_for_workers(rows: Any, columns: Columns, workers: int) -> Partition:
    partition = packing.pack(rows, columns)
    hashes = checksums.row_hashes(partition)
    checksum = checksums.of_rows(partition, hashes)
    partition["statistics"] = replace(partition["statistics"], checksum=checksum)
    if workers == 1:
        return shareable(partition)
    # Queries are sliced by their own hash. The order within one can be a ranking's position.
    return partition if "query" in partition else arrange_for_slicing(partition, hashes, workers)


def persist_partitions(packed: dd.Series, client: Client) -> list[Future[Partition]]:
    """Start all partitions at once, and return their futures in the frame's order."""
    futures = {future.key: future for future in futures_of(client.persist(packed))}
    return [futures[key] for key in sorted(futures)]


def independent_graphs(frame: dd.DataFrame | dd.Series) -> list[tuple[Key, Graph]]:
    """Return each partition's key and its own graph, alternating between the hosts of shards.

    The list is empty if partitions share a task, which would be computed again for each of them,
    or if they come from data that is already in the cluster.
    """
    if not is_repeatable(frame.expr):
        return []
    graph, found = dict(frame.__dask_graph__()), []
    seen: set[Key] = set()
    count_by_pool: Counter[frozenset[str]] = Counter()
    for key in frame.__dask_keys__():
        own: Graph = {}
        needed = [key]
        while needed:
            if (task := needed.pop()) not in own:
                if task in seen or task not in graph or isinstance(graph[task], Future):
                    return []
                own[task] = graph[task]
                needed += get_dependencies(graph, task)
        seen.update(own)
        annotations = filter(None, map(annotation_handed_over, own.values()))
        pool = frozenset(resource for each in annotations for resource in each.pool)
        count_by_pool[pool] += 1
        found.append((count_by_pool[pool], key, own))
    return [(key, own) for _, key, own in sorted(found, key=lambda each: each[0])]
