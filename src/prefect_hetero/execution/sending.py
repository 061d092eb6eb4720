"""Hands Prefect tasks to Dask: one at a time or, for `.map`, several in one graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed import Future

from prefect_hetero.execution.outcomes import Outcome
from prefect_hetero.execution.remote import Ticket, run_prefect_task
from prefect_hetero.placement import confinement
from prefect_hetero.placement.annotation import SENT, PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import Resources
from prefect_hetero.placement.scheduler import DESCRIPTION
from prefect_hetero.placement.worker import EXECUTOR

_LARGEST_LOT = 32


@dataclass(frozen=True)
class Letter:
    """All that the scheduler gets of one task."""

    ticket: Ticket
    annotation: PlacementAnnotation
    description: tuple[Any, ...]
    job: bytes = field(repr=False)


class _Lot:
    """Tasks of one `.map` that are yet to be sent. The first lots are small, to start soon."""

    def __init__(self, task: object) -> None:
        self.task = task
        self._waiting: list[tuple[Letter, Future[Outcome]]] = []
        self._size = 1

    def add(
        self, letter: Letter, need: Resources | None, context: PlacementContext
    ) -> Future[Outcome]:
        self._need, self._context = need, context
        future: Future[Outcome] = Future(letter.annotation.task, context.client)
        self._waiting.append((letter, future))
        if len(self._waiting) == self._size:
            self._size = min(2 * self._size, _LARGEST_LOT)
            self.flush()
        return future

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            if waiting:
                _post([letter for letter, _ in waiting], (), self._need, self._context)
        except BaseException:
            # Or they would be waited for without end.
            confinement.release(future for _, future in waiting)
            raise


_lot: ContextVar[_Lot | None] = ContextVar("hetero_lot", default=None)


@contextmanager
def in_lots(task: object) -> Iterator[None]:
    """Let the runs of this task wait for each other to be sent."""
    token = _lot.set(lot := _Lot(task))
    try:
        yield
    finally:
        # Copies of this context live on.
        lot.task = None
        _lot.reset(token)
        lot.flush()


def send(
    task: object,
    letter: Letter,
    inputs: Sequence[Any],
    need: Resources | None,
    context: PlacementContext,
) -> Future[Outcome]:
    # A task with inputs goes alone, as Dask drops a whole graph if one of its inputs is gone.
    lot = _lot.get()
    lot = lot if lot and lot.task is task and not inputs else None
    future = lot.add(letter, need, context) if lot else _post([letter], inputs, need, context)[0]
    context.futures.add(future)
    return future


def _post(
    letters: Sequence[Letter],
    inputs: Sequence[Any],
    need: Resources | None,
    context: PlacementContext,
) -> list[Future[Outcome]]:
    confinement.free_slot()
    by_key = {letter.annotation.task: letter for letter in letters}
    for key, letter in by_key.items():
        confinement.send_job(context.client, letter.annotation.run, key, letter.job)
    annotations = {
        SENT: {key: letter.annotation.to_dict() for key, letter in by_key.items()}.get,
        DESCRIPTION: {key: letter.description for key, letter in by_key.items()}.get,
    }
    with dask.annotate(**annotations, executor=EXECUTOR):
        futures: list[Future[Outcome]] = context.client.map(
            run_prefect_task,
            [letter.ticket for letter in letters],
            *([each] for each in inputs),
            key=list(by_key),
            resources=dict(need or {}),
            pure=False,
            fifo_timeout="0s",
        )
    return futures
