"""What the scheduler must know of a task, to report on it."""

from typing import Any
from uuid import UUID

from prefect import Task
from prefect.context import FlowRunContext, TagsContext


def describe(task: Task[Any, Any], task_run_id: UUID) -> tuple[Any, ...]:
    """Return the first fields of the task's `Usage`."""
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
