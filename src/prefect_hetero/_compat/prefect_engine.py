"""Runs Prefect's task engine in a long-lived worker that serves the flows of several servers.

Prefect assumes one server for each process, and has no hook for a task that is called directly.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from httpx import URL
from prefect import State, Task, get_client, task_engine
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.base import PrefectHttpxAsyncClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.concurrency.services import (
    ConcurrencySlotAcquisitionService,
    ConcurrencySlotAcquisitionWithLeaseService,
)
from prefect.context import (
    FlowRunContext,
    SyncClientContext,
    TaskRunContext,
)
from prefect.events.clients import PrefectEventsClient
from prefect.events.worker import EventsWorker, emit_events_to_cloud
from prefect.flows import Flow
from prefect.logging.handlers import APILogWorker
from prefect.logging.loggers import print_as_log
from prefect.results import should_persist_result
from prefect.settings import (
    PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW,
    get_current_settings,
    temporary_settings,
)
from prefect.utilities.annotations import NotSet

from prefect_hetero._compat.python_hooks import print_patch
from prefect_hetero._compat.verify import private_imports, probing, require, takes_effect

with private_imports():
    from prefect._internal.concurrency.threads import get_global_loop
    from prefect._internal.result_records import ResultRecordMetadata
    from prefect.context import _deployment_id, _deployment_parameters

require(
    "prefect._internal.concurrency.threads:EventLoopThread._on_shutdown",
    "prefect.client.base:PrefectHttpxAsyncClient._has_connected",
    "prefect.concurrency._asyncio:aacquire_concurrency_slots.instance",
    "prefect.concurrency._asyncio:aacquire_concurrency_slots_with_lease.instance",
    "prefect.context:SyncClientContext.__var__",
    "prefect.events.utilities:emit_event.instance",
    "prefect.events.worker:EventsWorker._client",
    "prefect.events.worker:EventsWorker._client_override",
    "prefect.events.worker:EventsWorker._drain",
    "prefect.events.worker:EventsWorker._orchestration_client",
    "prefect.events.worker:EventsWorker._queue",
    "prefect.task_engine:AsyncTaskRunEngine.patch_print",
    "prefect.task_engine:SyncTaskRunEngine.patch_print",
    "prefect:Task._user_cache_policy",
)


# One a second. Prefect's own ten would drop the task states of a server that merely restarts.
_RECONNECTION_ATTEMPTS = 120

_reached: set[URL] = set()

_slot_services: dict[str | None, set[Any]] = {}


def deployment_context() -> dict[str, Any]:
    """Return the part of `serialize_context()` that names the deployment."""
    deployment = _deployment_id.get()
    return {
        "deployment_id": deployment and str(deployment),
        "deployment_parameters": _deployment_parameters.get(),
    }


@contextmanager
def using_api_client(context: SyncClientContext) -> Iterator[None]:
    """Give an open API client to this thread. Entering its context is not thread-safe."""
    _reached.add(context.client.api_url)
    token = SyncClientContext.__var__.set(context)
    try:
        yield
    finally:
        SyncClientContext.__var__.reset(token)


@functools.cache
def prepare_worker() -> None:
    """Fit Prefect for a long-lived process that serves the flows of several servers."""
    names = {"Flow": Flow, "Task": Task, "ResultRecordMetadata": ResultRecordMetadata}
    FlowRunContext.model_rebuild(_types_namespace=names)
    TaskRunContext.model_rebuild(_types_namespace=names)

    printing = print_patch(print_as_log)
    vars(task_engine).update(patch_print=lambda: printing)

    # A new client gives up at once on a server that is away, where a used one retries for a
    # minute. Logs and concurrency slots have clients of their own, which are made on first use.
    make_client = PrefectHttpxAsyncClient.__init__

    def make_retrying_client(self: PrefectHttpxAsyncClient, *args: Any, **kwargs: Any) -> None:
        make_client(self, *args, **kwargs)
        self._has_connected = self.base_url in _reached

    PrefectHttpxAsyncClient.__init__ = make_retrying_client  # type: ignore[method-assign]

    # Prefect keeps one event sender for the process, whatever the URL, so that task states would
    # go on to the server of the first run.
    stock = EventsWorker.instance

    def instance(cls: type[EventsWorker], client_type: Any = None) -> EventsWorker:
        url = get_current_settings().api.url
        if client_type or not url or cls._client_override or emit_events_to_cloud():
            return stock(client_type)
        options = (("api_url", url), ("reconnection_attempts", _RECONNECTION_ATTEMPTS))
        return super(EventsWorker, cls).instance(PrefectEventsClient, options)

    EventsWorker.instance = classmethod(instance)  # type: ignore[assignment,method-assign]

    # Likewise the service that asks for the concurrency slots of a task's tags.
    def slots(cls: Any, names: frozenset[str]) -> Any:
        service = super(cls, cls).instance(_LimitsOfThisServer(names))
        _slot_services.setdefault(get_current_settings().api.url, set()).add(service)
        return service

    for service in (ConcurrencySlotAcquisitionService, ConcurrencySlotAcquisitionWithLeaseService):
        service.instance = classmethod(slots)  # type: ignore[assignment,method-assign]


class _LimitsOfThisServer(frozenset[str]):
    """Prefect finds a service by the hash of its arguments."""

    def __hash__(self) -> int:
        return hash((super().__hash__(), get_current_settings().api.url))


def skip_unused_cache_key(task: Task[Any, Any]) -> None:
    """Spare a task the hashing of all its inputs, which Prefect does even if it stores nothing.

    The default key holds the flow run's id, so it can only find what this very run has stored.
    """
    by_default = task._user_cache_policy is NotSet and task.persist_result is None
    stores = get_current_settings().tasks.default_persist_result or should_persist_result()
    if by_default and not stores:
        task.cache_policy = NO_CACHE


def wait_for_events(seconds: float) -> None:
    """Wait, within a limit, until the task states reported so far have left this process."""
    queue = EventsWorker.instance()._queue
    with queue.all_tasks_done:
        queue.all_tasks_done.wait_for(lambda: not queue.unfinished_tasks, seconds)


def drain(seconds: float) -> None:
    """Send the current server its last states and logs, and close the connections to it."""
    _reached.discard(URL(f"{get_current_settings().api.url}/"))
    for service in _slot_services.pop(get_current_settings().api.url, ()):
        _retire(service)
    for stopped in [_retire(EventsWorker.instance()), _retire(APILogWorker.instance())]:
        with suppress(TimeoutError):
            stopped.result(seconds)


def _retire(service: Any) -> Any:
    """Stop a service. Prefect's exit hooks would keep its clients: megabytes for each run."""

    def release(_: object) -> None:
        hooks = get_global_loop()._on_shutdown
        for hook in [hook for hook in hooks if getattr(hook.fn, "__self__", None) is service]:
            with suppress(ValueError):
                hooks.remove(hook)
        for name in ("_client", "_orchestration_client"):
            vars(service).pop(name, None)

    stopped = service._drain()
    stopped.add_done_callback(release)
    return stopped


def record_state(task: Task[Any, Any], task_run_id: UUID, state: State[Any]) -> State[Any]:
    """Give a task run its last state from here, when no worker is left to do it."""
    # The engine first looks up where results are stored, which may be just what has failed.
    task = copy.copy(task)
    task.result_storage = task.result_serializer = None
    task.cache_policy = NO_CACHE
    engine: Any = task_engine.SyncTaskRunEngine(task=task)
    # Without a flow run, Prefect would warn of each line that the engine logs.
    no_warning = temporary_settings({PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW: "ignore"})
    with (
        nullcontext() if FlowRunContext.get() else no_warning,
        engine.initialize_run(task_run_id=task_run_id),
    ):
        # The server keeps the newest state, and starting the engine has reported one.
        state.timestamp = datetime.now(UTC)
        engine.set_state(state, force=True)
        engine.call_hooks()
    return state


@functools.cache
def intercept_direct_calls(wrapper: Callable[..., Any]) -> None:
    """Route `task(...)` through `wrapper(run_task, ...)`. Prefect has no hook for it."""
    stock = task_engine.run_task

    def run_task(*args: Any, **kwargs: Any) -> Any:
        return None if probing("task_engine.run_task") else wrapper(stock, *args, **kwargs)

    task_engine.run_task = run_task
    with takes_effect("task_engine.run_task", "Calling a task"):
        Task(lambda: None, name="probe")()


def publish_markdown(text: str, key: str, description: str | None = None) -> None:
    """Create an artifact at once. In an asynchronous flow, Prefect would return a coroutine."""
    if FlowRunContext.get() or TaskRunContext.get():
        create_markdown_artifact(text, key, description, _sync=True)  # type: ignore[call-arg]
        return
    # That function is deprecated outside a run.
    artifact = ArtifactCreate(type="markdown", key=key, description=description, data=text)
    with get_client(sync_client=True) as client:
        client.create_artifact(artifact)
