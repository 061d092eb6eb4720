"""How large a pool should be, and which of its units may go. No I/O.

A unit is what a platform starts and stops: a process, a pod or an instance. Its workers bear its
name, alone or followed by a dash.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from prefect_hetero.placement.pools import CPU_MARKER, GPU, GPU_MARKER, Resources, WorkerInfo


@dataclass(frozen=True)
class Limits:
    """One pool.

    Attributes:
        offer: The resources of each of its workers, markers included.
        workers: How many workers a unit has.
        slots: How many tasks a worker takes at once.
    """

    minimum: int
    maximum: int
    offer: Resources
    workers: int = 1
    slots: int = 1

    @classmethod
    def of(
        cls, pool: str, least: int, most: int, resources: Resources, threads: int, workers: int = 1
    ) -> "Limits":
        if pool == "cpu":
            return cls(least, most, {**resources, CPU_MARKER: 1}, workers, threads)
        offer = {GPU: 1, **resources, GPU_MARKER: 1}
        return cls(least, most, offer, workers, max(int(offer[GPU]), 1))


@dataclass(frozen=True)
class Unit:
    """What the scheduler sees of a unit.

    Attributes:
        workers: How many of its workers have joined.
        idle: Seconds for which neither it nor its pool has been short of work.
        held: Why it must stay, if it must.
    """

    name: str
    workers: int = 1
    idle: float = 0
    held: str = ""


def size_for(limits: Limits, tasks: int, collective: bool = False) -> int:
    """Return the number of units for so many runnable tasks. Collective work takes them all.

    >>> size_for(Limits(0, 4, {}, slots=2), tasks=3)
    2
    """
    needed = limits.maximum if collective else math.ceil(tasks / (limits.workers * limits.slots))
    return min(max(needed, limits.minimum), limits.maximum)


def to_retire(units: Sequence[Unit], size: int, patience: float) -> list[str]:
    """Choose units beyond `size`: first those that have yet to join, then the newest."""
    free = [unit for unit in reversed(units) if not unit.held and unit.idle >= patience]
    free.sort(key=lambda unit: unit.workers > 0)
    return [unit.name for unit in free[: max(len(units) - size, 0)]]


def unit_of(worker: str, units: Collection[str]) -> str | None:
    """Return the unit that a worker belongs to, or None if somebody else started it.

    >>> unit_of("pod-1-gpu-0", {"pod-1", "pod-10"}), unit_of("pod-11", {"pod-1"})
    ('pod-1', None)
    """
    while worker and worker not in units:
        worker = worker.rpartition("-")[0]
    return worker or None


def prospects(limits: Mapping[str, Limits]) -> tuple[WorkerInfo, ...]:
    """Describe a worker of each pool that can grow, for judging which tasks can ever run."""
    return tuple(
        WorkerInfo("", f"a {pool} worker on demand", each.slots, 0, each.offer)
        for pool, each in limits.items()
        if each.maximum > each.minimum
    )
