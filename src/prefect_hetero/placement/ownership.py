"""Which of our tasks a thread works for, if any.

A new thread inherits no context, and a worker runs the tasks of many clients. So the owner is noted
at the moment when a task starts a thread, or hands a function to a thread pool.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from dask.typing import Key
from distributed import Worker, get_worker
from distributed.utils import thread_state
from distributed.worker_state_machine import TaskState

from prefect_hetero._compat.python_hooks import thread_patches
from prefect_hetero.placement.annotation import APPLIED, PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext, current_context


@dataclass(frozen=True)
class Owner:
    """One of our tasks on a worker: a Prefect task, which has a context, or its Dask work."""

    worker: Worker
    key: Key
    annotation: PlacementAnnotation
    context: PlacementContext | None = None


_inherited: ContextVar[Owner | None] = ContextVar("hetero_owner", default=None)


def owner_of_thread() -> Owner | None:
    """Return the task that this thread runs, or the one that started it, until that one ends."""
    worker = _this_worker()
    if worker and (context := current_context()) and context.lineage:
        return Owner(worker, context.lineage[-1], context.annotation, context)
    if worker and (key := getattr(thread_state, "key", None)):
        annotation = annotation_on_worker(worker.state.tasks.get(key))
        return Owner(worker, key, annotation) if annotation else None
    owner = _inherited.get()
    return owner if owner and owner.key in owner.worker.active_keys else None


def annotation_on_worker(task: TaskState | None) -> PlacementAnnotation | None:
    """Return the annotation of a worker's task, or None if the task is not ours."""
    annotation = task.annotations.get(APPLIED) if task and task.annotations else None
    return PlacementAnnotation.from_dict(annotation) if annotation else None


def annotation_of_dask_task() -> PlacementAnnotation | None:
    """Return the annotation of the Dask task that this thread runs."""
    key = getattr(thread_state, "key", None)
    worker = _this_worker() if key else None
    return annotation_on_worker(worker.state.tasks.get(key)) if key and worker else None


@contextmanager
def following_threads() -> Iterator[None]:
    """Note the owners of new threads in this process."""
    with _thread_start, _pool_submit:
        yield


def _this_worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:
        return None


_thread_start, _pool_submit = thread_patches(owner_of_thread, _inherited)
