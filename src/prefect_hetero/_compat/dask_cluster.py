"""Fails the tasks whose input a worker could not unpickle.

Dask marks the input as failed on that worker, tells nobody who waits for it, and so deadlocks:
https://github.com/dask/distributed/issues/6705. No public call fails a task from outside.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from dask.typing import Key
from distributed import Worker
from distributed.worker_state_machine import TaskErredMsg, TaskState


def drop_idle_connections(worker: Worker) -> None:
    """Dask would reuse the one whose sender still waits for a receipt, and fail the next fetch."""
    for connections in worker.rpc.available.values():
        for connection in connections:
            connection.abort()


def fail_dependents(worker: Worker, key: Key, is_ours: Callable[[TaskState], object]) -> None:
    failed = worker.state.tasks.get(key)
    if failed is None or failed.state != "error":
        return
    for task in failed.dependents:
        if task.state == "waiting" and is_ours(task):
            message = TaskErredMsg.from_task(failed, task.run_id, f"fetch-failed-{time.time()}")
            worker.batched_send(replace(message, key=task.key, startstops=[]).to_dict())
