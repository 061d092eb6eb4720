"""The running task's view of the cluster."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from distributed import Client, Future, get_client

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.calls import call_scheduler
from prefect_hetero.placement.pools import Resources, WorkerInfo
from prefect_hetero.placement.scheduler import PlacementPlugin

P = ParamSpec("P")
T = TypeVar("T")


class Cancelled(BaseException):
    """The run no longer wants this task. Not an Exception, so that user code lets it pass."""


@dataclass(frozen=True)
class PlacementContext:
    """While it is entered, all Dask work that this thread submits carries its annotation.

    Attributes:
        folder: The working folder of the flow's process, which relative paths refer to.
        require_gpu: Whether a GPU worker that has no GPU is an error.
        tag_resources: The cluster's own placement tags.
        lineage: The Dask keys of this task and of the tasks that submitted it.
        flow_client: The client to use in the flow's process. On a worker it is the worker's own.
        cancelled: Set once nobody waits for this task any more.
        futures: The Dask futures made in this context, which are released when it ends.
        computes_once: Whether frames from another pool will be computed once, so can stay lazy.
    """

    annotation: PlacementAnnotation
    folder: str
    require_gpu: bool = False
    tag_resources: Mapping[str, Resources] = field(default_factory=dict)
    lineage: tuple[str, ...] = ()
    flow_client: Client | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    futures: weakref.WeakSet[Future[Any]] = field(default_factory=weakref.WeakSet)
    computes_once: bool = False

    @property
    def client(self) -> Client:
        return self.flow_client or get_client()

    def ask(
        self,
        method: Callable[Concatenate[Any, str, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call a method of one of our scheduler plugins for this run."""
        result: T = call_scheduler(self.flow_client, method, self.annotation.run, *args, **kwargs)
        return result

    def workers(self, pool: Resources | None = None) -> list[WorkerInfo]:
        """List the workers of a pool, or all of them, by name."""
        return self.ask(PlacementPlugin.workers, pool or {})

    def using(self, pool: Resources) -> "PlacementContext":
        """Return this context, with its work sent to another pool."""
        return replace(self, annotation=replace(self.annotation, pool=pool))

    def on_behalf_of(self, annotation: PlacementAnnotation) -> "PlacementContext":
        """Return this context, working in another task's name and pool."""
        return replace(
            self, annotation=replace(self.annotation, task=annotation.task, pool=annotation.pool)
        )

    @contextmanager
    def entered(self) -> Iterator["PlacementContext"]:
        token = _context.set(self)
        try:
            yield self
        finally:
            _context.reset(token)

    def sleep(self, seconds: float) -> None:
        """Pause, but raise `Cancelled` as soon as the task is."""
        self.cancelled.wait(seconds)
        self.check_cancelled()

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled


_context: ContextVar[PlacementContext | None] = ContextVar("hetero_context", default=None)


def current_context() -> PlacementContext | None:
    """Return the running task's context, or None outside a `HeteroTaskRunner`'s tasks."""
    return _context.get()


def require_context(what: str) -> PlacementContext:
    """Return the running task's context, for work that cannot do without a cluster."""
    if (context := current_context()) is None:
        raise HeteroError(
            f"{what} needs a cluster, but it was not called in a flow that has one. "
            "Give the flow `task_runner=HeteroTaskRunner()`, or call `connect()` first."
        )
    return context
