"""Sends one flow's tasks to the cluster, and makes sure that each ends in a true final state."""

import contextvars
import copy
import pickle
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import UUID, uuid4

from distributed import Future, KilledWorker
from prefect import State, Task, states
from prefect.context import (
    AssetContext,
    FlowRunContext,
    SettingsContext,
    TagsContext,
    TaskRunContext,
)
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner
from prefect.utilities.annotations import allow_failure
from prefect.utilities.collections import visit_collection
from prefect.utilities.engine import collect_task_run_inputs_sync

from prefect_hetero._compat import prefect_engine
from prefect_hetero.errors import HeteroError, PlacementError
from prefect_hetero.execution.buffers import RepeatedValues
from prefect_hetero.execution.connection import Connection
from prefect_hetero.execution.futures import HeteroFuture
from prefect_hetero.execution.outcomes import Failure, Outcome
from prefect_hetero.execution.remote import TaskHeader, TaskPayload
from prefect_hetero.execution.run_context import RunContext, elsewhere
from prefect_hetero.execution.sending import TaskMessage, send
from prefect_hetero.execution.serialization import (
    Reduced,
    SerializedValue,
    as_upstream,
    as_value,
    pack,
)
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.pools import CPU_POOL, Resources, pool_of
from prefect_hetero.run_store.shared import Shared


@dataclass
class _Submission:
    """A task that has not ended yet.

    Attributes:
        inputs: What stood for each upstream task when this one was sent to Dask.
        tolerant: Whether it may run although an upstream task has failed.
        variables: The context of the `.submit` call, in which we record a state if a worker cannot.
    """

    task: Task[Any, Any]
    task_run_id: UUID
    need: Resources | None
    payload: bytes
    run_context: Shared[RunContext]
    upstream: list[HeteroFuture[Any]]
    tolerant: bool
    variables: contextvars.Context
    inputs: tuple[Any, ...] = ()


class Submitter:
    """The tasks of one flow run, or of one task that submits others."""

    def __init__(self, connection: Connection, nested_runner: TaskRunner[Any]) -> None:
        self._connection, self._context = connection, connection.context
        self._nested_runner = nested_runner
        self._repeats = RepeatedValues(self._context)
        self._pending: dict[HeteroFuture[Any], _Submission] = {}
        self._run_context: tuple[object, Shared[RunContext]] | None = None
        connection.on_failure.append(self._crash_all)

    def submit(
        self,
        task: Task[Any, Any],
        need: Resources | None,
        parameters: dict[str, Any],
        wait_for: Iterable[Any] | None,
        dependencies: dict[str, set[Any]] | None,
    ) -> HeteroFuture[Any]:
        self._connection.check()
        self._context.check_cancelled()
        task_run_id = uuid4()
        upstream: list[HeteroFuture[Any]] = []
        needs: set[str] = set()
        arguments = {name: self._repeats.argument(value) for name, value in parameters.items()}
        call = (task, arguments, dependencies, _own_context(task, task_run_id, parameters))
        payload = TaskPayload(
            self._pack(task, call, upstream, needs),
            self._pack(task, wait_for, upstream, needs) if wait_for else None,
        )
        submission = _Submission(
            task,
            task_run_id,
            need,
            pickle.dumps(payload),
            self._shared_context(task),
            upstream,
            bool(upstream) and _allows_failure((parameters, wait_for)),
            contextvars.copy_context(),
        )
        what, project = f"Task {task.name!r}", self._connection.project
        refusal = self._connection.refusal(what, need or CPU_POOL)
        refusal = refusal or project.refusal(what, needs, pool_of(need or CPU_POOL))
        sent = Future(uuid4().hex) if refusal else self._send(submission)
        future: HeteroFuture[Any] = HeteroFuture(task_run_id, sent, self._context)
        self._pending[future] = submission
        if refusal:
            self._end(future, _state_for(PlacementError(refusal)))
        else:
            sent.add_done_callback(lambda _: self._on_done(future))
        return future

    def wait_all(self) -> None:
        while self._pending:
            for future in list(self._pending):
                future.wait_settled()

    def cancel_all(self, message: str) -> None:
        for future in list(self._pending):
            finished = future.wrapped_future.status == "finished"
            self._end(future, None if finished else states.Cancelled(message=message))

    def close(self) -> None:
        self.cancel_all("The flow run ended before this task did.")
        self._connection.on_failure.remove(self._crash_all)

    def _crash_all(self, error: Exception) -> None:
        for future in list(self._pending):
            self._end(future, states.Crashed(message=str(error), data=error))

    def _pack(
        self, task: Task[Any, Any], value: Any, upstream: list[HeteroFuture[Any]], needs: set[str]
    ) -> SerializedValue:
        def on_future(future: PrefectFuture[Any]) -> Reduced:
            if isinstance(future, HeteroFuture) and future.context.client is self._context.client:
                upstream.append(future)
                return as_upstream(len(upstream) - 1)
            future.wait()
            return as_value(future.state)

        try:
            dump = partial(pack, value, self._context.annotation, on_future, repeats=self._repeats)
            return self._connection.project.pack(task.fn, needs, dump)
        except Exception:
            # If the project's code cannot travel, the workers must have it.
            try:
                return pack(value, self._context.annotation, on_future)
            except Exception as error:
                raise HeteroError(
                    f"The task {task.name!r} or one of its arguments cannot be pickled to go to a "
                    f"worker: {error}. Open clients, locks and files inside the task; there, "
                    "`distributed.get_client()` gives a Dask client."
                ) from error

    def _shared_context(self, task: Task[Any, Any]) -> Shared[RunContext]:
        settings = SettingsContext.get()
        if self._run_context is None or self._run_context[0] is not settings:
            plan = self._connection.project.plan(task.fn)
            captured = RunContext.capture(self._context, self._nested_runner, plan)
            with self._context.entered():
                self._run_context = (settings, Shared(captured))
        return self._run_context[1]

    def _send(self, submission: _Submission) -> Future[Outcome]:
        context, task, need = self._context, submission.task, submission.need
        key = f"{re.sub(r'[^A-Za-z0-9_]+', '_', task.name)}-{uuid4().hex}"
        annotation = PlacementAnnotation(
            context.annotation.run, key, pool_of(need or CPU_POOL), context.annotation.held
        )
        held = (*annotation.held, *(name for name, amount in (need or {}).items() if amount))
        header = TaskHeader(
            submission.task_run_id,
            replace(annotation, held=held),
            (*context.lineage, key),
            context.folder,
            context.require_gpu,
            context.tag_resources,
            submission.run_context,
        )
        submission.inputs = tuple(
            up.local_outcome or up.wrapped_future for up in submission.upstream
        )
        message = TaskMessage(
            header, annotation, _describe(task, submission.task_run_id), submission.payload
        )
        return send(task, message, submission.inputs, need, context)

    def _on_done(self, future: HeteroFuture[Any]) -> None:
        """Dask is done with a task. If it has no outcome, find out whose fault that is."""
        if (submission := self._pending.get(future)) is None:
            return
        if future.wrapped_future.status in ("finished", "lost"):
            return self._end(future, None)
        if waiting := next((up for up in submission.upstream if not up.settled), None):
            return waiting.add_done_callback(lambda _: self._on_done(future))
        now = [up.local_outcome or up.wrapped_future for up in submission.upstream]
        if self._connection.is_lost():
            return None
        if all(a is b for a, b in zip(now, submission.inputs, strict=True)):
            return self._end(future, _state_for(_error_of(future.wrapped_future)))
        # Dask has merely passed on the failure of an upstream task, for which we now have a state.
        blocker = next((up for up in submission.upstream if up.local_outcome), None)
        if blocker and blocker.local_outcome and not submission.tolerant:
            message = (
                f"Upstream task run '{blocker.task_run_id}' did not reach a 'COMPLETED' state."
            )
            state: State[Any] = states.Pending(name="NotReady", message=message)
            return self._end(future, state, blocker.local_outcome.failure)
        future.rewrap(submission.variables.copy().run(self._send, submission))
        future.wrapped_future.add_done_callback(lambda _: self._on_done(future))
        return None

    def _end(
        self, future: HeteroFuture[Any], state: State[Any] | None, cause: Failure | None = None
    ) -> None:
        """Settle a future, once: with the cluster's outcome, or else with this state."""
        with _ending:
            if (submission := self._pending.get(future)) is None:
                return
            local_outcome = None
            try:
                if state is not None:
                    state.state_details.task_run_id = future.task_run_id
                    local_outcome = Outcome.of(state, self._context.annotation, cause=cause)
                    if future.wrapped_future.status == "pending":
                        future.wrapped_future.release()
                    record = prefect_engine.record_state
                    submission.variables.copy().run(
                        record, submission.task, future.task_run_id, state
                    )
            finally:
                del self._pending[future]
        future.settle(local_outcome, self._connection.results.pop(future.wrapped_future.key, None))


_ending = threading.RLock()


def _own_context(task: Task[Any, Any], task_run_id: UUID, parameters: Any) -> dict[str, Any]:
    """Return the part of Prefect's `serialize_context()` that differs from task to task."""
    inputs = {name: collect_task_run_inputs_sync(value) for name, value in parameters.items()}
    assets = AssetContext.from_task_and_inputs(task, task_run_id, inputs, copy_to_child_ctx=True)
    if parent := TaskRunContext.get():
        # A child needs to know which task its parent is, but not its code or its arguments.
        shell = copy.copy(parent.task)
        shell.fn = elsewhere
        parent = parent.model_copy(update={"task": shell, "parameters": {}})
    return {
        "tags_context": TagsContext.get().serialize(),
        "asset_context": assets.serialize(),
        "task_run_context": parent and parent.serialize(),
    }


def _describe(task: Task[Any, Any], task_run_id: UUID) -> tuple[Any, ...]:
    """Return what the scheduler needs to report on a task: the first fields of its `Usage`."""
    run = FlowRunContext.get()
    log_prints = (
        run.flow.log_prints if task.log_prints is None and run and run.flow else task.log_prints
    )
    return (
        task.name,
        tuple(sorted({*task.tags, *TagsContext.get().current_tags})),
        str(task_run_id),
        str(run.flow_run.id) if run and run.flow_run else "",
        log_prints is not False,
    )


def _allows_failure(arguments: Any) -> bool:
    found = []
    visit_collection(arguments, lambda value: found.append(isinstance(value, allow_failure)))
    return any(found)


def _error_of(future: Future[Any]) -> BaseException:
    try:
        future.result(timeout=30)
    except BaseException as error:
        return error
    return HeteroError("Dask lost track of this task.")


def _state_for(error: BaseException) -> State[Any]:
    if isinstance(error, HeteroError):
        return states.Failed(message=f"{type(error).__name__}: {error}", data=error)
    if isinstance(error, KilledWorker):
        error = HeteroError(
            f"The worker running this task died {error.allowed_failures + 1} times, last "
            f"{error.last_worker.name} ({error.last_worker.address}), so the task was given up. "
            "If the worker's log speaks of memory, raise its limit or use smaller partitions."
        )
    elif not isinstance(error, Exception):
        error = HeteroError(f"The task was stopped by {error!r}.")
    return states.Crashed(message=str(error), data=error)
