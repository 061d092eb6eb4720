"""Annotates all that a task submits to Dask, and frees the task's slot while it waits."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import cache, partial
from typing import Any

import dask
from distributed import Client, Future, Worker, get_worker
from distributed.utils import thread_state
from distributed.worker_state_machine import SecedeEvent, TaskState

from prefect_hetero._compat import dask_client
from prefect_hetero._compat.dask_client import Expr, Futures, SubmitGraph, current_client
from prefect_hetero.placement.annotation import APPLIED, SENT, PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext, current_context
from prefect_hetero.placement.run_state import run_states

# The annotation for what a flow itself computes, for each client of the flow's process.
flow_annotations: weakref.WeakKeyDictionary[Client, PlacementAnnotation] = (
    weakref.WeakKeyDictionary()
)

# Work stealing fails on a kind of task whose duration is recorded as zero.
_SECEDED_DURATION = 0.01


@cache
def install(prepare: Callable[[Expr], Expr]) -> None:
    """Hook into Dask's client in this process. Each of our graphs goes through `prepare`."""
    dask_client.on_graph(partial(_submit_annotated, prepare))
    dask_client.before_waiting(free_slot)
    dask_client.cache_expressions_by(_expression_owner)


def free_slot() -> None:
    """Let the worker start other work while this task waits. Its resources stay held."""
    context = current_context()
    if context is None or context.flow_client or not context.lineage:
        return
    key = context.lineage[-1]
    task = run_states[context.annotation.run].tasks.get(key)
    if task and not task.has_seceded:
        task.has_seceded = True
        worker, stimulus = get_worker(), f"secede-{time.time()}"
        event = SecedeEvent(key=key, compute_duration=_SECEDED_DURATION, stimulus_id=stimulus)
        Context().run(worker.loop.add_callback, worker.handle_stimulus, event)


def release(futures: Iterable[Future[Any]]) -> None:
    """Give up futures now. Their work stops, and whoever waits for them wakes."""
    for future in list(futures):
        future.release()


def this_task_is_cancelled() -> bool:
    """Say whether the scheduler has withdrawn the Dask task that this thread runs."""
    state = get_worker().state.tasks.get(thread_state.key)
    return state is None or state.state == "cancelled"


def annotation_on_worker(task: TaskState | None) -> PlacementAnnotation | None:
    """Return the annotation of a worker's task, or None if the task is not ours."""
    annotation = task.annotations.get(APPLIED) if task and task.annotations else None
    return PlacementAnnotation.from_dict(annotation) if annotation else None


def annotation_of_dask_task() -> PlacementAnnotation | None:
    """Return the annotation of the Dask task that this thread runs."""
    key = getattr(thread_state, "key", None)
    worker = _this_worker() if key else None
    return annotation_on_worker(worker.state.tasks.get(key)) if key and worker else None


def _submit_annotated(
    prepare: Callable[[Expr], Expr], client: Client, expr: Expr, submit: SubmitGraph
) -> Futures:
    context = current_context() or _context_of_plain_thread()
    annotation = (
        context.annotation if context else annotation_of_dask_task() or flow_annotations.get(client)
    )
    if annotation is None or SENT in dask.get_annotations():
        return submit(expr)
    if context:
        context.check_cancelled()
        free_slot()
    expr = prepare(expr)
    with dask.annotate(**{SENT: annotation.to_dict()}):
        futures = submit(expr)
    if context:
        context.futures.update(futures.values())
    return futures


def _expression_owner() -> str | None:
    """Return the task, or else the run, that is building a Dask expression."""
    if context := current_context():
        return context.lineage[-1] if context.lineage else context.annotation.run
    annotation = (client := current_client.get()) and flow_annotations.get(client)
    return annotation.run if annotation else None


def _this_worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:
        return None


def _context_of_plain_thread() -> PlacementContext | None:
    """Guess the owner of a thread that a task started, which inherits no context."""
    if _this_worker() or flow_annotations or threading.current_thread() is threading.main_thread():
        return None
    latest = max(run_states.running_tasks(), key=lambda task: task.started, default=None)
    return latest.context if latest else None
