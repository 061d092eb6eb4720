"""What we need of workers and of the scheduler that Dask has no public call for."""

import time
from collections.abc import Callable
from dataclasses import replace

from dask.typing import Key
from distributed import Client, Scheduler, Worker
from distributed.scheduler import TaskState as SchedulerTaskState
from distributed.worker_state_machine import TaskErredMsg, TaskState

from prefect_hetero._compat.verify import require

require(
    "distributed:Scheduler._broker",
    "distributed:Worker._instances",
    "distributed.broker:Broker._topics",
    "distributed.core:ConnectionPool.available",
    "distributed.worker_state_machine:TaskErredMsg.from_task",
)


def drop_idle_connections(worker: Worker) -> None:
    """Dask would reuse the one whose sender still waits for a receipt, and fail the next fetch."""
    for connections in worker.rpc.available.values():
        for connection in connections:
            connection.abort()


def fail_dependents(worker: Worker, key: Key, is_ours: Callable[[TaskState], object]) -> None:
    """Fail the tasks whose input a worker could not unpickle.

    Dask marks the input as failed on that worker, tells nobody who waits for it, and so deadlocks:
    https://github.com/dask/distributed/issues/6705.
    """
    failed = worker.state.tasks.get(key)
    if failed is None or failed.state != "error":
        return
    for task in failed.dependents:
        if task.state == "waiting" and is_ours(task):
            message = TaskErredMsg.from_task(failed, task.run_id, f"fetch-failed-{time.time()}")
            worker.batched_send(replace(message, key=task.key, startstops=[]).to_dict())


def failed_inputs(ts: SchedulerTaskState) -> list[SchedulerTaskState]:
    return [dependency for dependency in ts.dependencies if dependency.state == "erred"]


def fail_with_inputs(scheduler: Scheduler, ts: SchedulerTaskState) -> None:
    """Fail a lost result that is needed, if one of its inputs has failed since it was computed.

    Dask passes a failure on only to the tasks that have no result at that moment.
    """
    is_needed = ts.state == "waiting" or (ts.state == "released" and (ts.who_wants or ts.waiters))
    if not is_needed or not (failed := failed_inputs(ts)):
        return
    for dependency in failed:
        # Dask would release an input that loses its last waiter, and forget its error.
        dependency.waiters = None
    ts.exception_blame = failed[0].exception_blame
    scheduler.transitions({ts.key: "erred"}, stimulus_id=f"input-failed-{time.time()}")


def drop_events(scheduler: Scheduler, topic: str) -> None:
    """Forget a client's log of events, which Dask would keep for another hour."""
    scheduler._broker._topics.pop(topic, None)


def running_workers() -> list[Worker]:
    """List this process's workers. `get_worker` works only in a thread that runs a task."""
    return [worker for worker in Worker._instances if worker.status.name in ("running", "paused")]


def worker_plugin_names(client: Client) -> dict[str, list[str]]:
    """Return the names of the plugins in each worker's process, by the worker's address.

    `doctor` must work where prefect-hetero is missing or Python differs, so this sends an
    expression and no function.
    """
    code = "[name for w in __import__('distributed').Worker._instances for name in w.plugins]"
    names: dict[str, list[str]] = client.run(eval, code, {})
    return names
