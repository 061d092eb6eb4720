"""The scheduler's side of scaling: it measures each pool's demand, and retires idle workers."""

import logging
import pickle
import time
from collections import defaultdict
from dataclasses import dataclass, field
from inspect import isawaitable
from itertools import islice
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from prefect_hetero.clusters.adaptive.policy import Limits, Unit, size_for, to_retire, unit_of
from prefect_hetero.placement.pools import GPU, SITE_PREFIX, Resources, fits
from prefect_hetero.placement.restrictions import annotation_of, is_gated
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Notice

# The name of the plugin, of its handler, and of the metadata that says which pools grow on demand.
SCALING = "prefect_hetero_scaling"

# A burst that the present workers finish within this time starts no others.
_BACKLOG_SECONDS = 1.5
_WISH_SECONDS = 5
_MOST_TASKS_SEEN = 10_000
# These will ask for the whole pool once they run. Knowing that spares a second wait for machines.
_COLLECTIVE = ("make_dmatrix-",)


@dataclass(frozen=True)
class Report:
    """What the process that owns the cluster says at each step.

    Attributes:
        units: The pool of each unit that it has started, oldest first.
        troubles: By pool, what keeps a unit from joining.
    """

    limits: dict[str, Limits]
    units: dict[str, str]
    idle_seconds: float
    troubles: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Orders:
    """What it is to do about it.

    Attributes:
        stop: Units whose workers have been retired.
        joined: How many workers each other unit has.
    """

    start: dict[str, int]
    stop: list[str]
    joined: dict[str, int]


@dataclass(frozen=True)
class PoolState:
    """A pool at the last step. `ready` counts the units whose workers have all joined."""

    limits: Limits
    units: int
    ready: int
    by_hand: int | None
    obstacle: str


class Sizer(SchedulerPlugin):
    """Methods with no underscore, other than the plugin's own, are called from afar."""

    name = SCALING

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._states: dict[str, PoolState] = {}
        self._by_hand: dict[str, tuple[str, int]] = {}
        self._wishes: dict[str, tuple[Resources, float]] = {}
        self._sites: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        self._busy_at: dict[str, float] = {}
        self._needed_at: dict[str, float] = {}
        self._coping_at: dict[str, float] = {}
        self.last_step = 0.0
        scheduler.handlers[SCALING] = self._answer

    def transition(self, key: Key, start: str, finish: str, *_: Any, **details: Any) -> None:
        if finish != "processing":
            return
        ts = self._scheduler.tasks[key]
        if ts.processing_on:
            self._busy_at[ts.processing_on.address] = time.monotonic()
        need = ts.resource_restrictions or ()
        if any(name.startswith(SITE_PREFIX) for name in need) and (annotation := annotation_of(ts)):
            self._sites[annotation.run].add(tuple(need))

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._busy_at.pop(worker, None)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._sites.pop(client, None)
        self._by_hand = {pool: pin for pool, pin in self._by_hand.items() if pin[0] != client}

    def state(self, pool: str) -> PoolState:
        return self._states[pool]

    def pin(self, run: str, pool: str, size: int | None) -> None:
        """Hold a pool at a size until the run ends, or let it follow its demand again."""
        self._by_hand.pop(pool, None)
        if size is not None:
            self._by_hand[pool] = run, size

    def wish_for_all(self, task: str, need: Resources) -> list[PoolState]:
        """Have the pools that meet a need grow to their maximum, for as long as a task runs."""
        self._wishes[task] = need, time.monotonic()
        return [state for state in self._states.values() if fits(need, state.limits.offer)]

    async def step(self, report: Report) -> Orders:
        """Compare each pool with its demand. Safe to repeat."""
        now = self.last_step = time.monotonic()
        crews: dict[str, list[WorkerState]] = {name: [] for name in report.units}
        for ws in self._scheduler.workers.values():
            if (name := unit_of(str(ws.name), crews)) and ws.status != Status.init:
                crews[name].append(ws)
        start, stop, remarks = {}, [], []
        for pool, limits in report.limits.items():
            own = {name: crew for name, crew in crews.items() if report.units[name] == pool}
            by_hand = self._by_hand[pool][1] if pool in self._by_hand else None
            size = self._size(pool, limits, own, now) if by_hand is None else by_hand
            obstacle = report.troubles.get(pool, "")
            if obstacle:
                self._tell(logging.WARNING, obstacle)
                remarks.append(obstacle)
            if by_hand == 0:
                remarks.append(f"scale() holds the {pool.upper()} pool at 0.")
            if size >= len(own):
                self._needed_at[pool] = now
                start[pool] = size - len(own)
            else:
                units = [self._describe(name, pool, crew, now) for name, crew in own.items()]
                stop += to_retire(units, size, report.idle_seconds if by_hand is None else 0)
                obstacle = next((f"{u.name} {u.held}." for u in units if u.held), obstacle)
            ready = sum(len(own[name]) >= limits.workers for name in own.keys() - stop)
            self._states[pool] = PoolState(limits, len(own), ready, by_hand, obstacle)
        growing = {pool: each.maximum > each.minimum for pool, each in report.limits.items()}
        self._scheduler.set_metadata([SCALING], growing)
        if coordinator := self._coordinator():
            coordinator.remark(" ".join(remarks))
        stop = await self._retire({name: crews[name] for name in stop})
        joined = {name: len(crew) for name, crew in crews.items() if name not in stop}
        return Orders({pool: count for pool, count in start.items() if count}, stop, joined)

    def announce(self, text: str) -> None:
        self._tell(logging.INFO, text)

    def _size(
        self, pool: str, limits: Limits, crews: dict[str, list[WorkerState]], now: float
    ) -> int:
        if limits.minimum == limits.maximum:
            return limits.minimum
        waiting = [
            ts
            for ts in islice(self._scheduler.unrunnable, _MOST_TASKS_SEEN)
            if _could_run(ts, limits.offer)
        ]
        workers = [ws for crew in crews.values() for ws in crew]
        collective = self._is_wished_for(limits.offer, now)
        if GPU in limits.offer:
            seen = [*waiting, *(ts for ws in workers for ts in ws.processing)]
            collective |= any(str(ts.key).startswith(_COLLECTIVE) for ts in seen)
            # Work that holds no GPU belongs to a task that does, or needs just some worker.
            tasks = sum(bool((ts.resource_restrictions or {}).get(GPU)) for ts in waiting)
            tasks += sum(round(ws.used_resources.get(GPU, 0)) for ws in workers)
            tasks = tasks or int(bool(waiting) or any(ws.processing for ws in workers))
        else:
            tasks = len(waiting) + len(self._scheduler.queued)
            tasks += sum(len(ws.processing) - len(ws.long_running) for ws in workers)
        size = size_for(limits, tasks, collective)
        if size <= len(crews):
            self._coping_at[pool] = now
        elif not collective and now - self._coping_at.get(pool, 0) < _BACKLOG_SECONDS:
            return max(len(crews), limits.minimum, 1)
        return size

    def _is_wished_for(self, offer: Resources, now: float) -> bool:
        tasks = self._scheduler.tasks
        self._wishes = {
            task: (need, when)
            for task, (need, when) in self._wishes.items()
            if (tasks[task].state == "processing" if task in tasks else now - when < _WISH_SECONDS)
        }
        return any(fits(need, offer) for need, _ in self._wishes.values())

    def _describe(self, name: str, pool: str, crew: list[WorkerState], now: float) -> Unit:
        held = next(filter(None, map(self._why_it_stays, crew)), "")
        for ws in crew:
            if ws.processing:
                self._busy_at[ws.address] = now
        moments = [self._busy_at.get(ws.address, 0) for ws in crew]
        return Unit(name, len(crew), now - max([self._needed_at.get(pool, 0), *moments]), held)

    def _why_it_stays(self, ws: WorkerState) -> str:
        coordinator = self._coordinator()
        if coordinator and ws.address in coordinator.leased():
            return "is training"
        if ws.processing:
            return "is running a task"
        alone = len(self._scheduler.running) <= 1
        if any(len(ts.who_has or ()) == 1 and (alone or not _is_result(ts)) for ts in ws.has_what):
            return "holds the only copy of data that the flow still refers to"
        for names in {names for sites in self._sites.values() for names in sites}:
            need = dict.fromkeys(names, 0)
            able = (w for w in self._scheduler.workers.values() if fits(need, w.resources))
            if min(able, key=lambda w: str(w.name), default=None) is ws:
                return "is needed to read its host's shards"
        return ""

    async def _retire(self, crews: dict[str, list[WorkerState]]) -> list[str]:
        addresses = [ws.address for crew in crews.values() for ws in crew]
        if addresses:
            await self._scheduler.retire_workers(addresses, close_workers=True)
        left = self._scheduler.workers
        return [name for name, crew in crews.items() if not any(ws.address in left for ws in crew)]

    def _coordinator(self) -> PlacementPlugin | None:
        plugin = self._scheduler.plugins.get(PlacementPlugin.name)
        return plugin if isinstance(plugin, PlacementPlugin) else None

    def _tell(self, level: int, text: str) -> None:
        if isinstance(store := self._scheduler.plugins.get(RunStore.name), RunStore):
            store.notify_all(Notice(level, text))

    async def _answer(self, call: bytes) -> bytes:
        method, arguments = pickle.loads(call)
        result = getattr(self, method)(*arguments)
        return pickle.dumps(await result if isawaitable(result) else result)


async def install(scheduler: Scheduler) -> Sizer:
    """Add the plugin to a scheduler of this process, unless it has it."""
    if SCALING not in scheduler.plugins:
        sizer = Sizer()
        await sizer.start(scheduler)
        scheduler.add_plugin(sizer)
    installed = scheduler.plugins[SCALING]
    assert isinstance(installed, Sizer)
    return installed


def _could_run(ts: TaskState, offer: Resources) -> bool:
    """Say whether a new worker with these resources could take a task that has none."""
    named = ts.host_restrictions or (ts.worker_restrictions and not is_gated(ts))
    return not named and fits(ts.resource_restrictions or {}, offer)


def _is_result(ts: TaskState) -> bool:
    """A Prefect task's result is kept as bytes, so Dask may move it to a worker of any pool."""
    return (annotation := annotation_of(ts)) is not None and annotation.task == ts.key
