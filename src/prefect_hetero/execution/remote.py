"""The function that Dask runs for each Prefect task."""

import asyncio
import pickle
import time
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from distributed import get_worker
from prefect import State
from prefect.states import Crashed
from prefect.task_engine import run_task_async, run_task_sync

from prefect_hetero.errors import HeteroError
from prefect_hetero.execution import run_context
from prefect_hetero.execution import prefect_internals
from prefect_hetero.execution.body import Body
from prefect_hetero.execution.outcomes import Outcome
from prefect_hetero.execution.parcels import Parcel
from prefect_hetero.placement import confinement
from prefect_hetero.placement.annotation import Label
from prefect_hetero.run_store.records import LARGEST_COPY, Attempts
from prefect_hetero.placement.scheduler import Coordinator
from prefect_hetero.placement.context import Scope
from prefect_hetero.run_store.shared import Shared
from prefect_hetero.placement.tags import TagResources
from prefect_hetero.placement.worker import on_cancel

_EVENT_SECONDS = 2
_KEEP_SECONDS = 30


@dataclass(frozen=True)
class Ticket:
    """All of a task that appears in Dask's graph."""

    task_run_id: UUID
    label: Label
    lineage: tuple[str, ...]
    folder: str
    require_gpu: bool
    tag_resources: TagResources
    run_context: Shared[run_context.RunContext]


@dataclass(frozen=True)
class Job:
    """The rest of it, which the worker fetches from the scheduler.

    Attributes:
        call: The task, its parameters, and the context that is its own.
    """

    call: Parcel = field(repr=False)
    wait_for: Parcel | None


def run_prefect_task(ticket: Ticket, *upstream: Outcome) -> Outcome:
    with confinement.profiled_as(None):
        return confinement.clean_context().run(_run_once, ticket, upstream)


def _run_once(ticket: Ticket, upstream: tuple[Outcome, ...]) -> Outcome:
    key = ticket.label.task
    scope = Scope(
        ticket.label, ticket.folder, ticket.require_gpu, ticket.tag_resources, ticket.lineage
    )
    attempts = scope.ask(Coordinator.begin, key)
    if attempts.finished:
        return _recall(ticket, attempts)
    body = Body(scope, attempts.count)
    confinement.running[key], on_cancel[key] = scope, body.cancel
    try:
        run_context = ticket.run_context.get()
        with scope.entered(), run_context.entered(run_context, scope):
            job = pickle.loads(attempts.job)
            state = _run(ticket, job, run_context.deployment, upstream, scope, body)
            cause = next((each.failure for each in upstream if each.failure), None)
            outcome = Outcome.of(state, scope.label, body.packed, cause)
            # The next task may kill this worker, and with it the report of this one's state.
            prefect_internals.wait_for_events(_EVENT_SECONDS)
        if not scope.cancelled.is_set():
            _secure(outcome, scope)
        return outcome
    finally:
        del on_cancel[key]
        confinement.end_task(key)


def _run(
    ticket: Ticket,
    job: Job,
    deployment: dict[str, Any],
    upstream: tuple[Outcome, ...],
    scope: Scope,
    body: Body,
) -> State[Any]:
    try:
        task, parameters, dependencies, own = job.call.open(
            scope, lambda i: upstream[i].open(scope)
        )
        wait_for = job.wait_for and job.wait_for.open(scope, lambda i: upstream[i].bare_state())
    except ImportError as error:
        raise HeteroError(
            f"The Dask worker {get_worker().name} cannot load this task: {error}. Install "
            f"{(error.name or 'that package').partition('.')[0]} there; `prefect-hetero doctor` "
            "compares the workers' packages with the flow's."
        ) from None
    if not own["task_run_context"]:
        # With a parent task, whether results are stored is known only inside the engine.
        prefect_internals.skip_unused_cache_key(task)
    arguments = {
        "task": body.around(task),
        "task_run_id": ticket.task_run_id,
        "parameters": parameters,
        "wait_for": wait_for,
        "dependencies": dependencies,
        "context": own | deployment,
        "return_type": "state",
    }
    state = asyncio.run(run_task_async(**arguments)) if task.isasync else run_task_sync(**arguments)
    assert isinstance(state, State)
    return state


def _secure(outcome: Outcome, scope: Scope) -> None:
    """Have the scheduler keep what the result points to, and remember that the task is done."""
    key, unknown = scope.label.task, list(outcome.keys)
    # The graph that makes these keys travels apart from this call, and may still be on its way.
    deadline = time.monotonic() + _KEEP_SECONDS
    while unknown and (unknown := scope.ask(Coordinator.keep, key, unknown)):
        pending = {future.key for future in scope.futures if not future.done()}
        if pending.isdisjoint(unknown) or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    copy = pickle.dumps(outcome) if outcome.__sizeof__() <= LARGEST_COPY else None
    scope.ask(Coordinator.finish, key, copy)


def _recall(ticket: Ticket, attempts: Attempts) -> Outcome:
    """Dask computes a lost result again, but a task that has completed must not run twice."""
    if attempts.copy:
        outcome: Outcome = pickle.loads(attempts.copy)
        return outcome
    error = HeteroError(
        f"The task {ticket.label.task.rpartition('-')[0]!r} finished, but its result was lost "
        "with its worker and was too large to keep a copy of. Run the flow again; a task that "
        "returns a Dask collection instead survives this."
    )
    state: State[Any] = Crashed(message=str(error), data=error)
    state.state_details.task_run_id = ticket.task_run_id
    return Outcome.of(state, ticket.label)
