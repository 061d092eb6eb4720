"""Who gets which worker's resources next. No I/O.

Dask sends a task to any worker that declares its resources, even if they are in use, so one GPU
can have a queue while another idles. We hold such tasks on the scheduler and decide here.
"""

import heapq
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefect_hetero.placement.pools import GPU, Resources, fits


@dataclass
class Lease:
    """A request to have several workers to oneself, all at once.

    Attributes:
        run: The run that asks.
        lineage: The Dask keys of the task that asks and of the tasks waiting for it. Their own
            hold on a GPU is idle, so it stands in nobody's way.
        pool: The workers that will do.
        most: How many of them to take; None for all.
        prefer: The workers to take first.
        granted: The workers given; empty while the request waits.
        among: If any are named, the only workers that will do.
        yields: Whether all other leases and tasks go first, even those that come later.
        turn: When its task was submitted. Tasks that start together may ask in any order.
    """

    run: str
    lineage: tuple[str, ...]
    pool: Resources
    most: int | None = None
    prefer: tuple[str, ...] = ()
    granted: tuple[str, ...] = ()
    among: tuple[str, ...] = ()
    yields: bool = False
    turn: float = 0


class TaskQueue:
    """The tasks that wait for resources. The cost of a decision does not grow with their number.

    >>> queue = TaskQueue()
    >>> queue.add("later", {"GPU": 1}, priority=(2,))
    >>> queue.add("sooner", {"GPU": 1}, priority=(1,))
    >>> queue.admit({"w": {"GPU": 1}}, closed=())
    {'sooner': 'w'}
    """

    def __init__(self) -> None:
        # One heap for each need. An entry counts only while `_turns` has its turn for its key.
        self._heaps: dict[frozenset[tuple[str, float]], list[tuple[Any, int, str]]] = {}
        self._turns: dict[str, int] = {}
        self._counter = itertools.count()

    def __len__(self) -> int:
        return len(self._turns)

    def add(self, key: str, need: Resources, priority: tuple[Any, ...]) -> None:
        self._turns[key] = turn = next(self._counter)
        heapq.heappush(self._heaps.setdefault(frozenset(need.items()), []), (priority, turn, key))

    def discard(self, key: str) -> None:
        self._turns.pop(key, None)
        if not self._turns:
            self._heaps.clear()

    def needs(self) -> list[Resources]:
        """Return the different needs of the tasks that wait."""
        return [dict(kind) for kind, heap in self._heaps.items() if self._has_task(heap)]

    def admit(self, free: Mapping[str, Resources], closed: Collection[str]) -> dict[str, str]:
        """Take tasks off the queue, by priority, and give them to workers with free resources.

        Workers in `closed` take no task that would hold a GPU.
        """
        left = {worker: dict(resources) for worker, resources in free.items()}
        admitted = {}
        heaps = self._heaps
        while heaps := {kind: heap for kind, heap in heaps.items() if self._has_task(heap)}:
            kind, heap = min(heaps.items(), key=lambda item: item[1][0])
            need = dict(kind)
            able = [w for w in left if fits(need, left[w]) and not (need.get(GPU) and w in closed)]
            if not able:
                del heaps[kind]
                continue
            self.discard(key := heapq.heappop(heap)[2])
            admitted[key] = worker = max(able, key=lambda w: sum(left[w][name] for name in need))
            for name, amount in need.items():
                left[worker][name] -= amount
        return admitted

    def _has_task(self, heap: list[tuple[Any, int, str]]) -> bool:
        while heap and self._turns.get(heap[0][2]) != heap[0][1]:
            heapq.heappop(heap)
        return bool(heap)


def grant(lease: Lease, members: Sequence[str], busy: Collection[str]) -> tuple[str, ...]:
    """Return the workers for a lease, or none of them if too few are idle.

    >>> grant(Lease("run", (), {}), ["a", "b"], busy={"b"})
    ()
    >>> grant(Lease("run", (), {}, most=1), ["a", "b"], busy={"a"})
    ('b',)
    """
    members = lease.among or members
    count = min(lease.most or len(members), len(members))
    idle = [worker for worker in dict.fromkeys([*lease.prefer, *members]) if worker in members]
    idle = [worker for worker in idle if worker not in busy]
    return tuple(sorted(idle[:count])) if len(idle) >= count else ()
