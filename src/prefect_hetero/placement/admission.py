"""Who gets which worker's resources next. No I/O.

Dask sends a task to any worker that declares its resources, even if they are in use, so one GPU
can have a queue while another idles. We hold such tasks on the scheduler and decide here.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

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
        turn: When its task was submitted. Tasks that start together may ask in any order.
    """

    run: str
    lineage: tuple[str, ...]
    pool: Resources
    most: int | None = None
    prefer: tuple[str, ...] = ()
    granted: tuple[str, ...] = ()
    turn: float = 0


def admit(
    waiting: Iterable[tuple[str, Resources]], free: Mapping[str, Resources], closed: Collection[str]
) -> dict[str, str]:
    """Give waiting tasks, in order, to workers whose resources are free.

    Workers in `closed` take no task that would hold a GPU.

    >>> admit([("a", {"GPU": 1}), ("b", {"GPU": 1})], {"w": {"GPU": 1}}, closed=())
    {'a': 'w'}
    """
    left = {worker: dict(resources) for worker, resources in free.items()}
    admitted = {}
    refused: list[Resources] = []
    for key, need in waiting:
        if need in refused:
            continue
        able = [w for w in left if fits(need, left[w]) and not (need.get(GPU) and w in closed)]
        if not able:
            refused.append(need)
            continue
        admitted[key] = worker = max(able, key=lambda w: sum(left[w][name] for name in need))
        for name, amount in need.items():
            left[worker][name] -= amount
    return admitted


def grant(lease: Lease, members: Sequence[str], busy: Collection[str]) -> tuple[str, ...]:
    """Return the workers for a lease, or none of them if too few are idle.

    >>> grant(Lease("run", (), {}), ["a", "b"], busy={"b"})
    ()
    >>> grant(Lease("run", (), {}, most=1), ["a", "b"], busy={"a"})
    ('b',)
    """
    count = min(lease.most or len(members), len(members))
    idle = [worker for worker in dict.fromkeys([*lease.prefer, *members]) if worker in members]
    idle = [worker for worker in idle if worker not in busy]
    return tuple(sorted(idle[:count])) if len(idle) >= count else ()
