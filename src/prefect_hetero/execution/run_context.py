"""The flow's settings and run context: sent once for a run, and rebuilt once on each worker."""

import copy
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from distributed import get_worker
from prefect import Flow, get_client
from prefect.client.base import ServerType
from prefect.context import FlowRunContext, SettingsContext, SyncClientContext
from prefect.logging.configuration import ensure_logging_setup
from prefect.task_runners import TaskRunner

from prefect_hetero._compat import prefect_engine, tag_slots
from prefect_hetero.clusters.versions import Versions, check_this_worker, own_versions
from prefect_hetero.execution.api_route import find_api
from prefect_hetero.execution.code_pickling import CodePlan
from prefect_hetero.execution.serialization import SerializedValue, pack
from prefect_hetero.execution.tag_limits import TagLimits
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.run_state import run_states

_DRAIN_SECONDS = 10

# What a task's own `.submit` calls use, if the task belongs to no flow.
runner_without_flow: ContextVar[TaskRunner[Any] | None] = ContextVar("hetero_runner", default=None)


@dataclass(frozen=True)
class RunContext:
    """What every task of a flow run needs to know of it."""

    settings: dict[str, Any] = field(repr=False)
    flow: dict[str, Any] = field(repr=False)
    parameters: SerializedValue
    deployment: dict[str, Any] = field(repr=False)
    runner: TaskRunner[Any]
    versions: Versions = field(default_factory=own_versions)
    host: str = field(default_factory=lambda: socket.gethostname())

    @classmethod
    def capture(
        cls, context: PlacementContext, runner: TaskRunner[Any], plan: CodePlan | None
    ) -> "RunContext":
        """Read the current context. `runner` is what a task's own `.submit` calls will use."""
        settings_context, run = SettingsContext.get(), FlowRunContext.get()
        assert settings_context is not None
        settings = settings_context.serialize()
        # Without a URL, every worker would start a temporary server of its own.
        api = run.client if run else get_client(sync_client=True)
        settings["settings"].setdefault("api", {})["url"] = str(api.api_url).rstrip("/")
        flow, parameters = {}, {}
        if not run:
            # Prefect would warn of each line that its engine logs.
            to_api = settings["settings"].setdefault("logging", {}).setdefault("to_api", {})
            to_api["when_missing_flow"] = "ignore"
        else:
            flow = run.model_copy(update={"flow": None, "parameters": None}).serialize()
            # The real flow would drag along everything that its function refers to.
            flow["flow"] = run.flow and Flow(elsewhere, run.flow.name, version=run.flow.version)
            parameters = {k: _portable(v, context, plan) for k, v in (run.parameters or {}).items()}
        packed = pack(parameters, context.annotation, plan=plan)
        return cls(settings, flow, packed, prefect_engine.deployment_context(), runner)


class _Rebuilt:
    """A run's context as live objects, with one API client for all of its tasks on this worker."""

    def __init__(self, run_context: RunContext, context: PlacementContext) -> None:
        prefect_engine.prepare_worker()
        tag_slots.install()
        check_this_worker(get_worker().name, run_context.versions)
        self._route, flow_run = ExitStack(), (run_context.flow.get("flow_run") or {}).get("id")
        self.settings = find_api(
            _settings_from(run_context.settings), flow_run, context, self._route, run_context.host
        )
        self.url = self.settings.settings.api.url
        self.users, self.ended = 0, False
        with self.settings.model_copy():
            ensure_logging_setup()
            self.api = SyncClientContext()
            self.api.client.__enter__()
            self.limits = TagLimits(self.api.client.read_global_concurrency_limits)
            self.flow = None
            if run_context.flow:
                parameters = run_context.parameters.open(context)
                self.flow = FlowRunContext(
                    **run_context.flow | {"parameters": parameters},
                    client=self.api.client,
                    task_runner=run_context.runner,
                    detached=True,
                )

        _contexts_by_server[self.url] += 1

    def close_if_unused(self) -> None:
        if self.users or not self.ended:
            return
        _contexts_by_server[self.url] -= 1
        if not _contexts_by_server[self.url]:
            del _contexts_by_server[self.url]
            with self.settings.model_copy():
                prefect_engine.drain(_DRAIN_SECONDS)
        self.api.client.__exit__(None, None, None)
        self._route.close()


# Prefect's senders of events and logs are shared by all runs that report to one server.
_contexts_by_server: Counter[str | None] = Counter()
_last_settings: tuple[dict[str, Any], SettingsContext] | None = None
_lock = threading.RLock()


def _settings_from(fields: dict[str, Any]) -> SettingsContext:
    """Building settings takes a tenth of a second, and one run's are mostly those of the last."""
    global _last_settings
    if _last_settings is None or _last_settings[0] != fields:
        _last_settings = (copy.deepcopy(fields), SettingsContext(**fields))
    return _last_settings[1]


@contextmanager
def entered(run_context: RunContext, context: PlacementContext) -> Iterator[None]:
    """Put this thread in the flow's context."""
    state = run_states[context.annotation.run]
    with _lock:
        contexts = state.resource(_rebuilt_contexts)
        if id(run_context) not in contexts:
            contexts[id(run_context)] = _Rebuilt(run_context, context)
        live = contexts[id(run_context)]
        live.users += 1
    try:
        with ExitStack() as stack:
            stack.enter_context(live.settings.model_copy())
            stack.enter_context(prefect_engine.using_api_client(live.api))
            # Prefect Cloud need not list a tag's limit among the global ones.
            if live.api.client.server_type is not ServerType.CLOUD:
                stack.enter_context(tag_slots.only_for(live.limits))
            runner = run_context.runner.duplicate()
            if live.flow:
                own = {"task_runner": runner, "run_results": {}}
                stack.enter_context(live.flow.model_copy(update=own))
            else:
                stack.callback(runner_without_flow.reset, runner_without_flow.set(runner))
            stack.enter_context(runner)
            yield
    finally:
        with _lock:
            live.users -= 1
            # A task that outlives its run has to clean up after itself.
            live.ended |= state.is_closed
            live.close_if_unused()


@contextmanager
def _rebuilt_contexts() -> Iterator[dict[int, _Rebuilt]]:
    contexts: dict[int, _Rebuilt] = {}
    yield contexts
    with _lock:
        for live in contexts.values():
            if not live.ended:
                live.ended = True
                live.close_if_unused()


def _portable(value: Any, context: PlacementContext, plan: CodePlan | None) -> Any:
    """A parameter that cannot be pickled matters only to a task that is given it."""
    try:
        pack(value, context.annotation, plan=plan)
    except Exception:
        return f"<{type(value).__name__}>"
    return value


def elsewhere() -> None:
    """Stands for the function of a flow or task that runs in another process."""
