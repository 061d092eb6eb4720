"""Finds the workers that hold up a run, because they are silent or Dask has paused them."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from prefect_hetero.placement.pools import fits
from prefect_hetero.placement.restrictions import annotation_of, is_gated

_LATE_SECONDS = 1


@dataclass(frozen=True)
class Stall:
    """A worker that a run is waiting for. It lasts for as long as an equal one is found.

    Attributes:
        kind: A worker is "busy" if it is paused, but the run would wait for a running task anyway.
        last_seen: The last heartbeat of a silent worker.
    """

    worker: str
    kind: Literal["silent", "paused", "busy"]
    last_seen: float = 0


def find_stalls(scheduler: Scheduler, run: str, barriers: Iterable[TaskState]) -> set[Stall]:
    """The barriers are those of shuffles, which send rows to workers that hold no task yet."""
    since = time.time() - _LATE_SECONDS
    shuffling = {
        address
        for ts in barriers
        if ts.state in ("waiting", "processing") and _is_of(run, ts)
        for address in ts.worker_restrictions or ()
    }
    silent = {
        Stall(str(ws.name), "silent", ws.last_seen)
        for ws in scheduler.workers.values()
        if ws.last_seen < since
        and (
            ws.address in shuffling or any(_is_of(run, ts) for ts in (*ws.processing, *ws.has_what))
        )
    }
    return silent | set(_pauses(scheduler, run))


def _pauses(scheduler: Scheduler, run: str) -> Iterator[Stall]:
    """A paused worker finishes the tasks that it has started, and starts no other."""
    paused = {ws for ws in scheduler.workers.values() if ws.status == Status.paused}
    if not paused:
        return
    working = {ws for ws in paused if any(_computes(ts, ws) for ts in ws.executing)}
    for ws in paused:
        if any(_is_of(run, ts) for ts in ws.processing - ws.long_running - ws.executing.keys()):
            yield Stall(str(ws.name), "busy" if ws in working else "paused")
    # Many tasks may wait, but they have few different needs.
    for ts in {_needs(ts): ts for ts in scheduler.unrunnable if _is_of(run, ts)}.values():
        able = {ws for ws in scheduler.workers.values() if _may_run(ts, ws)}
        is_queued = not able <= paused or any(ws in working or _is_full(ws, ts) for ws in able)
        for ws in able & paused:
            yield Stall(str(ws.name), "busy" if is_queued else "paused")


def _is_of(run: str, ts: TaskState) -> bool:
    return bool((annotation := annotation_of(ts)) and annotation.run == run)


def _computes(ts: TaskState, ws: WorkerState) -> bool:
    """A task that has seceded waits for other tasks, unless it is a step such as a rank."""
    annotation = annotation_of(ts)
    return ts not in ws.long_running or bool(annotation and annotation.task != ts.key)


def _needs(ts: TaskState) -> tuple[frozenset[object], ...]:
    resources = (ts.resource_restrictions or {}).items()
    return tuple(
        frozenset(n or ()) for n in (resources, ts.worker_restrictions, ts.host_restrictions)
    )


def _may_run(ts: TaskState, ws: WorkerState) -> bool:
    named = {*(ts.worker_restrictions or ()), *(ts.host_restrictions or ())}
    is_named = not named or is_gated(ts) or not named.isdisjoint((ws.address, ws.host))
    return is_named and fits(ts.resource_restrictions or {}, ws.resources)


def _is_full(ws: WorkerState, ts: TaskState) -> bool:
    free = {name: max(n - ws.used_resources.get(name, 0), 0) for name, n in ws.resources.items()}
    return not fits(ts.resource_restrictions or {}, free)
