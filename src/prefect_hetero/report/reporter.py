"""Passes on to Prefect what the cluster knows of a run: log lines, progress and placement."""

import json
import logging
import time
from collections.abc import Callable
from typing import TypeVar
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext

from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.report.artifacts import optional_artifact
from prefect_hetero.report.placement import build_report, overview, placement_rows
from prefect_hetero.report.text import as_cell, as_markdown
from prefect_hetero.run_store import log_buffer
from prefect_hetero.run_store.log_buffer import LogLine
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Progress, Updates, Usage
from prefect_hetero.utils.urls import redact

T = TypeVar("T")

_PROGRESS_KEY = "training-progress"
_PLACEMENT_KEY = "placement"
_PROGRESS_SECONDS = 2
_MOST_WARNINGS = 5


class Reporter:
    """Publishes the monitor's updates, and the placement artifact after the last one."""

    def __init__(self, context: PlacementContext, flow: FlowRunContext | None) -> None:
        self._context = context
        self._run = flow.flow_run if flow else None
        self._client = flow.client if flow else None
        self._flow_name = flow.flow.name if flow and flow.flow else ""
        self._bars: dict[str, UUID] = {}
        self._unsent: dict[str, tuple[Usage | None, Progress]] = {}
        self._sent_at = 0.0

    def publish(self, updates: Updates, last: bool) -> None:
        for line in updates.lines:
            self._log(line, updates.tasks.get(line.task))
        self._unsent |= {key: (updates.tasks.get(key), at) for key, at in updates.trainings.items()}
        if self._unsent and (last or time.monotonic() - self._sent_at >= _PROGRESS_SECONDS):
            while self._unsent:
                key, (task, progress) = self._unsent.popitem()
                with optional_artifact(_PROGRESS_KEY):
                    self._publish_progress(key, task, progress)
            self._sent_at = time.monotonic()
        if last:
            with optional_artifact(_PLACEMENT_KEY):
                self._publish_placement()

    def _log(self, line: LogLine, task: Usage | None) -> None:
        task = task if task and task.task_run_id else None
        if not self._run:
            return _show(line, task)
        logger = logging.getLogger("prefect.task_runs" if task else "prefect.flow_runs")
        wanted = line.logger or task is None or task.logs_prints
        if not (wanted and logger.isEnabledFor(line.level)):
            return
        extra = {
            "flow_run_id": (task and task.flow_run_id) or str(self._run.id),
            "flow_run_name": self._run.name,
            "flow_name": self._flow_name,
        }
        if task:
            name = f"{task.name}-{task.task_run_id[:3]}"
            extra |= {
                "task_run_id": task.task_run_id,
                "task_run_name": name,
                "task_name": task.name,
            }
        logger.log(line.level, "[%s] %s", line.worker, redact(line.text), extra=extra)

    def _publish_progress(self, key: str, task: Usage | None, progress: Progress) -> None:
        if not self._run:
            return
        percent = round(100 * progress.done / max(progress.total, 1), 1)
        done = "finished" if percent == 100 else f"{progress.done:,} of {progress.total:,}"
        text = as_markdown(f"{progress.what}: {done}. {progress.detail}".strip())
        if key in self._bars:
            update = ArtifactUpdate(data=percent, description=text)
            self._call(lambda client: client.update_artifact(self._bars[key], update))
            return
        artifact = ArtifactCreate(
            type="progress",
            key=_PROGRESS_KEY,
            data=percent,
            description=text,
            flow_run_id=UUID(task.flow_run_id) if task and task.flow_run_id else self._run.id,
            task_run_id=UUID(task.task_run_id) if task and task.task_run_id else None,
        )
        self._bars[key] = self._call(lambda client: client.create_artifact(artifact)).id

    def _publish_placement(self) -> None:
        report = build_report(*self._context.ask(RunStore.history))
        if self._run and report.tasks:
            rows = [{k: as_cell(v) for k, v in row.items()} for row in placement_rows(report)]
            paragraphs = [overview(report), *report.warnings[:_MOST_WARNINGS]]
            artifact = ArtifactCreate(
                type="table",
                key=_PLACEMENT_KEY,
                data=json.dumps(rows),
                description="\n\n".join(map(as_markdown, paragraphs)),
                flow_run_id=self._run.id,
            )
            self._call(lambda client: client.create_artifact(artifact))

    def _call(self, request: Callable[[SyncPrefectClient], T]) -> T:
        if isinstance(self._client, SyncPrefectClient):
            return request(self._client)
        with get_client(sync_client=True) as client:
            return request(client)


def _show(line: LogLine, task: Usage | None) -> None:
    """Log a line of a connection that has no flow run."""
    # The throttle's warning goes on to point to the workers' output, which is not kept here.
    text = f"{line.text.partition('. ')[0]}." if line.logger == log_buffer.__name__ else line.text
    source = f"{task.name} on {line.worker}" if task else line.worker
    run_logger().log(line.level, "[%s] %s", source, redact(text))
