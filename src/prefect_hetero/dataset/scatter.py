"""Has a frame's partitions read and packed, no further ahead than the GPU workers can follow.

Dask queues root tasks by itself, but not those that are restricted to a pool.
"""

from collections import Counter, deque
from typing import Any

import dask.dataframe as dd
from dask.core import get_dependencies
from dask.typing import Key
from distributed import Future, futures_of

from prefect_hetero._compat.handover import annotation_handed_over
from prefect_hetero.clusters.adaptive.requests import limits_of
from prefect_hetero.data.loading import without_pandas
from prefect_hetero.dataset import packing
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.dataset.transfer import as_block
from prefect_hetero.models.columns import Columns
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pinning import is_repeatable
from prefect_hetero.placement.pools import CPU_MARKER

Graph = dict[Key, Any]

# One partition at work and one waiting keep a thread busy.
_AHEAD_PER_THREAD = 2


class Feed:
    """Packs in the frame's own pool, where that fuses with the read, which skips unused columns.

    Args:
        whole: Whether each packed partition will go to its GPU worker uncut.

    Attributes:
        started: The partitions that are packed, or under way, and have not been taken.
        size: The bytes that all will have when packed, if that is known beforehand.
    """

    def __init__(
        self, frame: dd.DataFrame, columns: Columns, packer: PlacementContext, whole: bool
    ) -> None:
        self.packer, self.columns = packer, columns
        source, rows = without_pandas(frame, columns.all) or (frame[columns.all], None)
        self.size = None if rows is None else 4 * rows * len(columns.all)
        options = {"meta": (None, object), "enforce_metadata": False, "clear_divisions": True}
        function = pack_block if whole else packing.pack
        with packer.entered():
            packed = source.map_partitions(function, columns, **options).optimize()
            self.started: list[Future[Part]] = []
            self._unstarted = deque(separate(packed))
            if not self._unstarted:
                futures = {each.key: each for each in futures_of(packer.client.persist(packed))}
                self.started = [futures[key] for key in sorted(futures)]
        self.total = len(self)
        limits = limits_of(packer, "cpu") if CPU_MARKER in packer.annotation.pool else None
        self._threads_on_demand = limits.maximum * limits.workers * limits.slots if limits else 0
        self.start(self.ahead())

    def __len__(self) -> int:
        return len(self.started) + len(self._unstarted)

    def ahead(self) -> int:
        """Return how many partitions keep the pool busy, or make it grow to its maximum."""
        if not self._unstarted:
            return self.total
        workers = self.packer.workers(self.packer.annotation.pool)
        return _AHEAD_PER_THREAD * max(sum(w.threads for w in workers), self._threads_on_demand, 1)

    def start(self, count: int) -> None:
        """See to it that so many partitions are started."""
        rank = len(self._unstarted) / self.total - 1
        lot = [self._unstarted.popleft() for _ in range(min(count, len(self)) - len(self.started))]
        if lot:
            graph = {key: node for _, own in lot for key, node in own.items()}
            keys = [key for key, _ in lot]
            with self.packer.entered():
                self.started += self.packer.client.get(graph, keys, sync=False, priority=rank)

    def take(self, count: int) -> list[Future[Part]]:
        """Hand over the next partitions. Dask frees each once the caller has let go of it."""
        self.start(count)
        taken, self.started = self.started[:count], self.started[count:]
        return taken


def pack_block(partition: Any, columns: Columns) -> Part:
    return as_block(packing.pack(partition, columns))


def separate(frame: Any) -> list[tuple[Key, Graph]]:
    """Return each partition's key and its own graph, with the hosts of shards taking turns.

    Return none if partitions share a step, which would be computed again for each, or if they
    come from data that is in the cluster already.
    """
    if not is_repeatable(frame.expr):
        return []
    graph, found = dict(frame.__dask_graph__()), []
    taken: set[Key] = set()
    turns: Counter[frozenset[str]] = Counter()
    for key in frame.__dask_keys__():
        own: Graph = {}
        needed = [key]
        while needed:
            if (step := needed.pop()) not in own:
                if step in taken or step not in graph or isinstance(graph[step], Future):
                    return []
                own[step] = graph[step]
                needed += get_dependencies(graph, step)
        taken.update(own)
        labels = filter(None, map(annotation_handed_over, own.values()))
        place = frozenset(resource for label in labels for resource in label.pool)
        turns[place] += 1
        found.append((turns[place], key, own))
    return [(key, own) for _, key, own in sorted(found, key=lambda each: each[0])]
