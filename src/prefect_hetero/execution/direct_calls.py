"""Places the work of a task that is called directly, which bypasses any task runner."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask
from prefect import Task
from prefect.context import TagsContext

from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.execution.cudf_frames import receive
from prefect_hetero.execution.session import RunnerSession, current_session
from prefect_hetero.placement.builtin import builtin_of, computes_once
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pools import pool_of


def call_directly(run_task: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wrap Prefect's `run_task`, through which `task(...)` runs."""
    session, task = current_session(), kwargs.get("task")
    if task is None or session is None:
        return run_task(*args, **kwargs)
    outer = current_context()
    if session.is_interactive and builtin_of(task.fn) and not outer:
        return _submit_and_wait(session, **kwargs)
    need = session.need(task) if task.tags or TagsContext.get().current_tags else None
    if (
        need
        and not (outer and outer.annotation.pool == pool_of(need))
        and task.name not in session.warned
    ):
        session.warned.add(task.name)
        run_logger().warning(
            "The task %r has a placement tag, but was called directly, so it runs in %s process. "
            "Call it with `.submit(...)` to have it placed.",
            task.name,
            "its caller's" if outer or session.is_interactive else "the flow's",
        )
    if not need or not builtin_of(task.fn):
        return run_task(*args, **kwargs)
    # Our own tasks only direct work, which can still go to the right pool.
    outer = outer or session.connection().context
    context = outer.using(pool_of(need))
    receiver = replace(context, computes_once=computes_once(task.fn))
    kwargs["parameters"] = {
        name: receive(each, outer.annotation, receiver) if dask.is_dask_collection(each) else each
        for name, each in kwargs["parameters"].items()
    }
    with context.entered():
        result = run_task(*args, **kwargs)
    return receive(result, context.annotation, outer) if dask.is_dask_collection(result) else result


def _submit_and_wait(
    session: RunnerSession,
    task: Task[Any, Any],
    parameters: dict[str, Any],
    wait_for: Any = None,
    return_type: str = "result",
) -> Any:
    """A connection may last for days, and only a submitted task frees all it holds when it ends."""
    future = session.runner.submit(task, parameters, wait_for)
    future.wait()
    if monitor := session.connection().monitor:
        monitor.catch_up()
    return future.state if return_type == "state" else future.result()
