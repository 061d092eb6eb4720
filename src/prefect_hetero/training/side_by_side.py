"""Runs many jobs on the same rows, each on a group of GPU workers that has a copy of them all."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from distributed.utils import set_thread_state, thread_state

from prefect_hetero.dataset import capacity
from prefect_hetero.dataset.capacity import Tier, Workload
from prefect_hetero.dataset.copies import copy_to
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import GPU_MARKER, GPU_POOL, WorkerInfo
from prefect_hetero.training.worker_group import (
    ATTEMPTS,
    WorkerGroup,
    WorkerLost,
    lease_when_idle,
    wait_for_pool,
)

J = TypeVar("J")
T = TypeVar("T")

_POLL_SECONDS = 0.25
_STOP_SECONDS = 1


class Jobs(Protocol[J]):
    """Work for `run_side_by_side`. Each group of workers calls it from a thread of its own."""

    def take(self) -> J | None:
        """Return a job for a group that is ready, or None if there are no more. One at a time."""

    def run(self, job: J, datasets: list[Dataset], group: WorkerGroup) -> None:
        """Do a job, in `group.context`. After `WorkerLost` it is run again."""

    def give_up(self, job: J, error: HeteroError) -> None:
        """Hear of a job that has lost its workers too often."""


def on_gpu_pool(context: PlacementContext) -> PlacementContext:
    """Return the context for a task that directs GPU work, but holds no GPU itself."""
    return context if GPU_MARKER in context.annotation.pool else context.using(GPU_POOL)


def run_side_by_side(
    jobs: Jobs[J],
    datasets: Sequence[Dataset],
    workload: Workload,
    context: PlacementContext,
    *,
    workers_per_job: int = 1,
) -> None:
    """Run all the jobs. Between two of them, a group gives way to any other work for its GPUs.

    Workers that join meanwhile take part. An error of one job stops the others, and is raised.

    Args:
        workload: The whole of one job. If it does not fit on `workers_per_job`, groups are larger.
    """
    queue, size = _Queue(jobs), workers_per_job
    running: dict[futures.Future[None], _Runner[J]] = {}
    confinement.free_slot()
    try:
        while running or queue.has_jobs():
            context.check_cancelled()
            if not running:
                size = _group_size(workload, datasets, workers_per_job, context)
            if queue.has_jobs():
                taken = {each.address for runner in running.values() for each in runner.workers}
                pool = context.workers(context.annotation.pool)
                idle = [worker for worker in pool if worker.address not in taken]
                for start in range(0, len(idle) - size + 1, size):
                    runner = _Runner(queue, datasets, workload, idle[start : start + size], context)
                    running[_in_thread(runner.run)] = runner
            for ended in futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED).done:
                del running[ended]
                ended.result()
    finally:
        for runner in running.values():
            runner.cancel()
        futures.wait(running, _STOP_SECONDS)


def while_alive(group: WorkerGroup, compute: Callable[[], T]) -> T:
    """Call a function that waits for Dask work on a group's rows, or raise `WorkerLost`.

    A lost worker's copies are not made again, so the function itself would go on waiting.
    """
    context = replace(group.context, cancelled=threading.Event(), futures=weakref.WeakSet())
    with context.entered():
        result = _in_thread(compute)
    try:
        while not futures.wait([result], _POLL_SECONDS).done:
            group.context.check_cancelled()
            group.check_alive()
        if result.exception():
            group.check_alive()
        return result.result()
    finally:
        context.cancelled.set()
        confinement.release(context.futures)


def _group_size(
    workload: Workload, datasets: Iterable[Dataset], least: int, context: PlacementContext
) -> int:
    workers = wait_for_pool(context, "Each training", least, "workers_per_trial")
    memory = list(WorkerGroup.discover(context, "training", workers, measure=True).memory.values())
    external = any(each.external_memory for each in datasets)
    size = capacity.group_size(workload, memory, least, external)
    if size > least:
        log_notice(
            f"The rows do not fit on fewer workers, so {size} share each training.", once=True
        )
    choice = capacity.choose_for_all([(workload.share(size), each) for each in memory], None)
    if choice.tier is Tier.EXTERNAL or external:
        warn("The rows are in external memory, so each training bins them again.", once=True)
    return size


class _Queue(Generic[J]):
    """Hands out the jobs, and first those that have to run again."""

    def __init__(self, jobs: Jobs[J]) -> None:
        self.jobs = jobs
        self._again: deque[tuple[J, int]] = deque()
        self._has_new, self._lock = True, threading.Lock()

    def has_jobs(self) -> bool:
        return self._has_new or bool(self._again)

    def take(self) -> tuple[J, int] | None:
        """Return a job, and the number of this attempt at it."""
        with self._lock:
            if self._again:
                return self._again.popleft()
            job = self.jobs.take() if self._has_new else None
            self._has_new = job is not None
            return None if job is None else (job, 1)

    def put_back(self, job: J, attempt: int, lost: WorkerLost) -> None:
        if attempt == ATTEMPTS:
            self.jobs.give_up(job, lost.as_final())
        else:
            warn(f"{lost} That training runs again (attempt {attempt + 1}).")
            self._again.append((job, attempt + 1))


class _Runner(Generic[J]):
    """Runs jobs on one group of workers, until none are left or it loses a worker."""

    def __init__(
        self,
        queue: _Queue[J],
        datasets: Sequence[Dataset],
        workload: Workload,
        workers: list[WorkerInfo],
        context: PlacementContext,
    ) -> None:
        self.workers = workers
        self._queue, self._datasets, self._workload = queue, datasets, workload
        self._context = replace(context, cancelled=threading.Event(), futures=weakref.WeakSet())
        self._copies: list[Dataset] = []

    def run(self) -> None:
        with self._context.entered(), closing(self):
            while self._run_next():
                pass

    def cancel(self) -> None:
        self._context.cancelled.set()

    def close(self) -> None:
        self._copies.clear()
        if self._context.cancelled.is_set():
            confinement.release(self._context.futures)

    def _run_next(self) -> bool:
        with lease_when_idle(self._context, self.workers, self._queue.has_jobs) as is_leased:
            if not (is_leased and (taken := self._queue.take())):
                return False
            job, attempt = taken
            try:
                group = WorkerGroup.discover(
                    self._context, "training", self.workers, measure=not self._copies
                )
                self._copies = self._copies or self._copy(group)
                self._queue.jobs.run(job, self._copies, group)
            except WorkerLost as lost:
                self._queue.put_back(job, attempt, lost)
                return False
            except BaseException:
                self.cancel()
                raise
        return True

    def _copy(self, group: WorkerGroup) -> list[Dataset]:
        share = self._workload.share(len(group))
        choice = capacity.choose_for_all([(share, each) for each in group.memory.values()], None)
        return [
            copy_to(dataset, group.addresses, choice.on_disk, self._context, group.wait)
            for dataset in self._datasets
        ]


def _in_thread(function: Callable[[], T]) -> futures.Future[T]:
    """Run a function in a new thread, in which Dask and Prefect see the same task as in this."""
    executor = futures.ThreadPoolExecutor(1, "hetero-group")
    future = executor.submit(copy_context().run, partial(_run, function, dict(vars(thread_state))))
    executor.shutdown(wait=False)
    return future


def _run(function: Callable[[], T], state: dict[str, Any]) -> T:
    with set_thread_state(**state):
        return function()
