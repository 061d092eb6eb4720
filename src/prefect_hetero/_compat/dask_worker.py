"""Patches of a worker, whose plugins can watch what it does but not change it.

For work that is not ours, each only calls what it replaces.
"""

import functools
import traceback
from collections.abc import Callable, Collection
from contextvars import Context, ContextVar
from typing import Any

import distributed.worker
from dask.typing import Key
from distributed import Worker
from distributed.protocol.core import loads
from distributed.worker_state_machine import (
    GatherDepFailureEvent,
    GatherDepSuccessEvent,
    StateMachineEvent,
    TaskState,
)

from prefect_hetero._compat.dask_cluster import drop_idle_connections
from prefect_hetero._compat.verify import require

require(
    "distributed:Worker.periodic_callbacks",
    "distributed:Worker.gather_dep.get_data_from_worker",
    "distributed:secede.handle_stimulus",
    "distributed.worker_state_machine:BaseWorker.handle_stimulus.gather_dep",
)

_unpickling_errors: ContextVar[list[BaseException]] = ContextVar("hetero_unpickling_errors")


def keep_context_from_other_tasks(worker: Worker, in_our_task: Callable[[], object]) -> None:
    """Dask would hand the context variables of a task that secedes on to those that start next."""
    stock = worker.handle_stimulus

    def handle_stimulus(*events: StateMachineEvent) -> None:
        return Context().run(stock, *events) if in_our_task() else stock(*events)

    vars(worker)["handle_stimulus"] = handle_stimulus


def fail_only_unreadable_inputs(worker: Worker, is_ours: Callable[[TaskState], object]) -> None:
    """Have a fetch fail for just the inputs that cannot be unpickled, whatever their error.

    Dask fetches many inputs in one message, and fails them all if one cannot be unpickled. If that
    one raises an `OSError`, it blames the network instead, and fetches them again without end.
    """
    _note_unpickling_errors()
    stock = worker.gather_dep

    async def fetch(peer: str, keys: Collection[Key], **details: Any) -> StateMachineEvent:
        errors: list[BaseException] = []
        token = _unpickling_errors.set(errors)
        try:
            event = await stock(peer, keys, **details)
        finally:
            _unpickling_errors.reset(token)
        if not errors:
            return event
        drop_idle_connections(worker)
        return GatherDepFailureEvent.from_exception(errors[-1], worker=peer, **details)

    async def gather_dep(peer: str, keys: Collection[Key], **details: Any) -> StateMachineEvent:
        inputs = filter(None, map(worker.state.tasks.get, keys))
        if not any(is_ours(task) for each in inputs for task in each.dependents):
            return await stock(peer, keys, **details)
        event = await fetch(peer, keys, **details)
        if len(keys) == 1 or not isinstance(event, GatherDepFailureEvent):
            return event
        events = [await fetch(peer, [key], **details) for key in keys]
        if all(isinstance(each, GatherDepFailureEvent) for each in events):
            return event
        # The worker asks again for the inputs that are left out here.
        fetched = [each.data for each in events if isinstance(each, GatherDepSuccessEvent)]
        data = {key: value for each in fetched for key, value in each.items()}
        return GatherDepSuccessEvent(worker=peer, data=data, **details)

    vars(worker)["gather_dep"] = gather_dep


@functools.cache
def _note_unpickling_errors() -> None:
    stock = distributed.worker.get_data_from_worker

    @functools.wraps(stock)
    async def get_data_from_worker(*args: Any, **kwargs: Any) -> Any:
        try:
            return await stock(*args, **kwargs)
        except Exception as error:
            # Dask turns an EOFError into the error of a closed connection.
            causes = filter(None, [error.__context__, error])
            _unpickling_errors.get([]).extend(filter(_arose_in_unpickling, causes))
            raise

    distributed.worker.get_data_from_worker = get_data_from_worker


def _arose_in_unpickling(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is loads.__code__ for frame, _ in frames)


def set_profile_interval(worker: Worker, seconds: float) -> None:
    """Change how often a running worker samples its tasks, unless its profiler is off."""
    if timer := worker.periodic_callbacks.get("profile"):
        timer.callback_time = 1000 * seconds
