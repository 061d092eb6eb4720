"""Hands Prefect tasks to Dask: one at a time or, for `.map`, several in one graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed import Future

from prefect_hetero.execution.outcomes import Outcome
from prefect_hetero.execution.remote import TaskHeader, run_prefect_task
from prefect_hetero.execution.worker import EXECUTOR
from prefect_hetero.placement import confinement
from prefect_hetero.placement.annotation import SENT, PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import Resources
from prefect_hetero.placement.scheduler import DESCRIPTION
from prefect_hetero.run_store.plugin import send_payload

_LARGEST_BATCH = 32


@dataclass(frozen=True)
class TaskMessage:
    """All that the scheduler gets of one task."""

    header: TaskHeader
    annotation: PlacementAnnotation
    description: tuple[Any, ...]
    payload: bytes = field(repr=False)


class _Batch:
    """Tasks of one `.map` that are yet to be sent. The first batches are small, to start soon."""

    def __init__(self, task: object) -> None:
        self.task = task
        self._waiting: list[tuple[TaskMessage, Future[Outcome]]] = []
        self._size = 1

    def add(
        self, message: TaskMessage, need: Resources | None, context: PlacementContext
    ) -> Future[Outcome]:
        self._need, self._context = need, context
        future: Future[Outcome] = Future(message.annotation.task, context.client)
        self._waiting.append((message, future))
        if len(self._waiting) == self._size:
            self._size = min(2 * self._size, _LARGEST_BATCH)
            self.flush()
        return future

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            if waiting:
                _submit([message for message, _ in waiting], (), self._need, self._context)
        except BaseException:
            # Or they would be waited for without end.
            confinement.release(future for _, future in waiting)
            raise


_batch: ContextVar[_Batch | None] = ContextVar("hetero_batch", default=None)


@contextmanager
def batching(task: object) -> Iterator[None]:
    """Let the runs of this task wait for each other to be sent."""
    token = _batch.set(batch := _Batch(task))
    try:
        yield
    finally:
        # Copies of this context live on.
        batch.task = None
        _batch.reset(token)
        batch.flush()


def send(
    task: object,
    message: TaskMessage,
    inputs: Sequence[Future[Any]],
    need: Resources | None,
    context: PlacementContext,
) -> Future[Outcome]:
    # A task with inputs goes alone, as Dask drops a whole graph if one of its inputs is gone.
    batch = _batch.get()
    batch = batch if batch and batch.task is task and not inputs else None
    future = (
        batch.add(message, need, context) if batch else _submit([message], inputs, need, context)[0]
    )
    context.futures.add(future)
    return future


def _submit(
    messages: Sequence[TaskMessage],
    inputs: Sequence[Future[Any]],
    need: Resources | None,
    context: PlacementContext,
) -> list[Future[Outcome]]:
    confinement.free_slot()
    by_key = {message.annotation.task: message for message in messages}
    for key, message in by_key.items():
        send_payload(context.client, message.annotation.run, key, message.payload)
    annotations = {
        SENT: {key: message.annotation.to_dict() for key, message in by_key.items()}.get,
        DESCRIPTION: {key: message.description for key, message in by_key.items()}.get,
    }
    with dask.annotate(**annotations, executor=EXECUTOR):
        futures: list[Future[Outcome]] = context.client.map(
            run_prefect_task,
            [message.header for message in messages],
            *([each] for each in inputs),
            key=list(by_key),
            resources=dict(need or {}),
            pure=False,
            fifo_timeout="0s",
        )
    return futures
