"""Our plugin on the scheduler. It acts only on work that carries one of our labels."""

import asyncio
import pickle
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState
from tornado.ioloop import PeriodicCallback

from prefect_hetero.errors import HeteroError
from prefect_hetero.run_store import accounting
from prefect_hetero.placement import restrictions
from prefect_hetero.placement.admission import Lease
from prefect_hetero.placement.calls import HANDLER
from prefect_hetero.placement.dispatch import Dispatcher
from prefect_hetero.run_store.log_buffer import LogLine
from prefect_hetero.placement.pools import Resources, WorkerInfo
from prefect_hetero.run_store.records import (
    Attempts,
    Notice,
    Progress,
    Run,
    Status,
    Usage,
    WorkerLog,
)
from prefect_hetero.execution.relay import RELAY, Relay
from prefect_hetero.placement.restrictions import annotation_of

WANT = "prefect-hetero-want"
JOB = "prefect-hetero-job"
LINE = "prefect-hetero-line"
RESULT = "prefect-hetero-result"
RUN_ENDED = "prefect_hetero_run_ended"
# The annotation that gives a Prefect task's name, tags and ids: the first fields of `Usage`.
DESCRIPTION = "hetero-task"

_REVIEW_MS = 250
_HEARD_SECONDS = 10
_LARGEST_FORWARDED = 2**14


class Coordinator(SchedulerPlugin):
    """Keeps work in its pool, hands out GPUs, and remembers each run until its client leaves.

    Methods whose first argument is `run` are called from afar, through `PlacementContext.ask`.
    """

    name = "prefect-hetero"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[str, Run] = {}
        self._dispatcher = Dispatcher(scheduler, self._runs)
        self._barriers: set[TaskState] = set()
        # For each task whose result holds futures, a stand-in client that wants their keys.
        self._keepers: set[Key] = set()
        self._dispatch_due = False
        scheduler.handlers[HANDLER] = self._answer
        scheduler.handlers[RELAY] = Relay().handle
        scheduler.stream_handlers[WANT] = self._want
        scheduler.stream_handlers[JOB] = self._take_job
        scheduler.stream_handlers[LINE] = self._take_line
        self._reviews = PeriodicCallback(self._review, _REVIEW_MS)
        self._reviews.start()

    async def close(self) -> None:
        self._reviews.stop()

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Key], **_: Any) -> None:
        for ts, annotation in restrictions.take_annotations(scheduler.tasks[key] for key in tasks).items():
            if (run := self._runs.get(annotation.run)) is None:
                continue
            restrictions.confine(scheduler, ts, annotation, run)
            if ts.key == annotation.task and ts.annotations:
                run.usage[annotation.task] = Usage(*ts.annotations.pop(DESCRIPTION))
                if restrictions.holds_resources(ts) and not ts.worker_restrictions:
                    self._dispatcher.gate(ts)
            elif restrictions.is_shuffle_barrier(ts) and not ts.worker_restrictions:
                self._barriers.add(ts)
                restrictions.pin_shuffle(scheduler, ts)

    def transition(self, key: Key, start: str, finish: str, *_: Any, **details: Any) -> None:
        ts = self._scheduler.tasks.get(key)
        if ts is None or (annotation := annotation_of(ts)) is None:
            return
        if run := self._runs.get(annotation.run):
            if finish == "processing" and ts.processing_on:
                accounting.note_start(run, annotation, ts)
            elif start == "processing" and (
                ws := self._scheduler.workers.get(details.get("worker", ""))
            ):
                accounting.note_finish(run, annotation, ts, ws, details.get("startstops") or [])
        if finish == "forgotten":
            self._barriers.discard(ts)
        if key == annotation.task:
            self._follow_prefect_task(ts, run, start, finish)

    def _follow_prefect_task(self, ts: TaskState, run: Run | None, start: str, finish: str) -> None:
        dispatcher = self._dispatcher
        if start == "processing":
            for name in [
                name for name, lease in dispatcher.leases.items() if ts.key in lease.lineage
            ]:
                del dispatcher.leases[name]
            if run:
                run.progress.pop(str(ts.key), None)
        if ts in dispatcher.gated:
            if finish in ("memory", "forgotten"):
                dispatcher.gated.discard(ts)
                # A finished task comes back only to recall its result, which any worker can do.
                ts.worker_restrictions = ts.resource_restrictions = None
            elif start == "processing":
                dispatcher.gate(ts)
        if dispatcher.gated or dispatcher.leases:
            self._dispatch_soon()
        if finish in ("released", "forgotten") and ts.key in self._keepers:
            # A result that was lost with its worker passes through "released", but is still wanted.
            self._scheduler.loop.add_callback(self._drop_keeper, ts)
        if finish == "forgotten" and run:
            run.forget(str(ts.key))

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        for barrier in self._barriers:
            restrictions.pin_shuffle(scheduler, barrier)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        # A run may fail before it is opened, while it waits for workers.
        if self._runs.pop(client, None) is None and not client.startswith("HeteroClient-"):
            return
        leases = self._dispatcher.leases
        for name in [name for name, lease in leases.items() if lease.run == client]:
            del leases[name]
        # A run's own worker plugins carry its name. It cannot remove them if it was killed.
        for name in [name for name in scheduler.worker_plugins if name.endswith(client)]:
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)
        # Dask would keep the client's log of events for another hour.
        scheduler.loop.call_later(1, scheduler._broker._topics.pop, client, None)
        message = {"op": RUN_ENDED, "run": client}
        scheduler.loop.add_callback(scheduler.broadcast, msg=message, on_error="ignore")

    def leased(self) -> set[str]:
        """Return the workers that trainings have to themselves."""
        return {address for lease in self._dispatcher.leases.values() for address in lease.granted}

    def remark(self, text: str) -> None:
        """Say what keeps workers from joining, for the errors of the work that needs them."""
        self._dispatcher.remark = text

    def tell_all(self, notice: Notice) -> None:
        for run in self._runs:
            self.put_notice(run, notice)

    def worker_ready(self, run: str, address: str) -> None:
        for barrier in self._barriers:
            restrictions.pin_shuffle(self._scheduler, barrier)
        if (ws := self._scheduler.workers.get(address)) in self._scheduler.running:
            runnable = self._scheduler.bulk_schedule_unrunnable_after_adding_worker(ws)
            self._scheduler.transitions(runnable, stimulus_id=f"hetero-worker-{time.time()}")
        self._dispatch_soon()

    def open_run(self, run: str, settings: Run) -> None:
        self._runs[run] = settings

    def workers(self, run: str, pool: Resources) -> list[WorkerInfo]:
        resolved = self._runs[run].resolve(pool) if run in self._runs else pool
        return restrictions.members(self._scheduler, resolved)

    def put_shared(self, run: str, digest: str, data: bytes) -> None:
        self._run(run).shared[digest] = data

    def get_shared(self, run: str, digest: str) -> bytes:
        return self._run(run).shared[digest]

    def begin(self, run: str, task: str) -> Attempts:
        """Count an attempt at a task, and return what is known of the earlier ones."""
        attempts = self._run(run).attempts.setdefault(task, Attempts())
        attempts.count += 1
        return replace(attempts, notes={})

    def keep(self, run: str, task: str, keys: Collection[Key]) -> list[Key]:
        """Keep these keys for as long as the task's result lives. Return those not yet known."""
        if task not in self._scheduler.tasks:
            return []
        self._keepers.add(task)
        known = [key for key in keys if key in self._scheduler.tasks]
        self._scheduler.client_desires_keys(keys=known, client=_keeper(task))
        return [key for key in keys if key not in self._scheduler.tasks]

    def finish(self, run: str, task: str, copy: bytes | None) -> None:
        """Note that a task is done. A small result goes on to the flow, which need not ask."""
        if ts := self._scheduler.tasks.get(task):
            self._run(run).finish(task, copy)
            wanted = self._scheduler.clients.get(run) in (ts.who_wants or ())
            if wanted and copy and len(copy) <= _LARGEST_FORWARDED:
                self._scheduler.client_send(run, {"op": RESULT, "task": task, "copy": copy})

    def put_note(self, run: str, task: str, name: str, note: bytes) -> None:
        """Keep something for a task's later attempts, until it finishes."""
        self._run(run).attempts.setdefault(task, Attempts()).notes[name] = note

    def get_note(self, run: str, task: str, name: str) -> bytes | None:
        return self._run(run).attempts.get(task, Attempts()).notes.get(name)

    def lease(self, run: str, name: str, request: Lease) -> tuple[str, ...]:
        """Join the queue for workers, or ask again. Return the workers once they are granted."""
        request.pool = self._run(run).resolve(request.pool)
        asker = self._scheduler.tasks.get(next(iter(request.lineage), ""))
        request.turn = asker.priority[1] if asker and asker.priority else self._scheduler.generation
        lease = self._dispatcher.leases.setdefault(name, request)
        self._dispatcher.dispatch()
        return lease.granted

    def end_lease(self, run: str, name: str) -> None:
        self._dispatcher.leases.pop(name, None)
        self._dispatch_soon()

    def put_progress(self, run: str, task: str, progress: Progress | None) -> None:
        if progress is None:
            self._run(run).progress.pop(task, None)
        else:
            accounting.note_progress(self._run(run), task, progress)

    def put_notice(self, run: str, notice: Notice) -> bool:
        """Pass a notice on to the flow, unless it has been. Return whether it is new."""
        notices = self._run(run).notices
        if is_new := notice not in notices:
            notices.append(notice)
        return is_new

    def responsive(self, run: str) -> list[str]:
        """Return the workers that have been heard from lately."""
        since = time.time() - min(self._run(run).silence, _HEARD_SECONDS)
        return [at for at, ws in self._scheduler.workers.items() if ws.last_seen > since]

    def silence(self, run: str) -> float:
        return self._run(run).silence

    def patience(self, run: str) -> float:
        return self._run(run).patience

    def status(self, run: str, notices_seen: int) -> Status:
        record = self._run(run)
        frozen = [
            str(ws.name)
            for ws in self._scheduler.workers.values()
            if time.time() - ws.last_seen > record.silence
            and any(
                (annotation := annotation_of(ts)) and annotation.run == run
                for ts in (*ws.processing, *ws.has_what)
            )
        ]
        waiting = self._dispatcher.waiting(record)
        return Status(dict(record.progress), waiting, frozen, record.notices[notices_seen:])

    def history(self, run: str) -> tuple[list[Usage], dict[str, WorkerLog], list[Notice]]:
        record = self._run(run)
        accounting.note_workers(self._scheduler, record)
        return list(record.usage.values()), record.workers, record.notices

    def news(self, run: str) -> accounting.News:
        return accounting.take_news(self._run(run))

    def _run(self, run: str) -> Run:
        if run not in self._runs:
            raise HeteroError("The flow run that this work belongs to has ended.")
        return self._runs[run]

    def _answer(self, call: bytes) -> bytes:
        method, run, args, kwargs = pickle.loads(call)
        try:
            return pickle.dumps((True, getattr(self, method)(run, *args, **kwargs)))
        except HeteroError as error:
            return pickle.dumps((False, error))

    def _take_job(self, run: str, task: str, job: bytes, client: str) -> None:
        if run in self._runs:
            self._runs[run].attempts[task] = Attempts(job=job)

    def _take_line(self, run: str, line: tuple[Any, ...], worker: str) -> None:
        if run in self._runs:
            self._runs[run].lines.put(LogLine(*line))

    def _want(self, keys: Collection[Key], client: str) -> None:
        """Have a client want existing keys. It hears of those that are gone, and does not wait."""
        scheduler = self._scheduler
        scheduler.client_desires_keys([key for key in keys if key in scheduler.tasks], client)
        if gone := [key for key in keys if key not in scheduler.tasks]:
            reason = "its data is no longer in the cluster"
            scheduler.client_send(client, {"op": "cancelled-keys", "keys": gone, "reason": reason})

    def _drop_keeper(self, ts: TaskState) -> None:
        if ts.state in ("released", "forgotten") and ts.key in self._keepers:
            self._keepers.discard(ts.key)
            name = _keeper(ts.key)
            wanted = [kept.key for kept in self._scheduler.clients[name].wants_what]
            self._scheduler.client_releases_keys(wanted, name)
            del self._scheduler.clients[name]

    def _dispatch_soon(self) -> None:
        # Never in the middle of the scheduler's own transitions.
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        self._dispatcher.dispatch()

    def _review(self) -> None:
        if self._runs:
            self._dispatcher.dispatch()
            self._dispatcher.review()
            for run in self._runs.values():
                accounting.sample_memory(self._scheduler, run)


def _keeper(task: Key) -> str:
    return f"prefect-hetero-result-{task}"
