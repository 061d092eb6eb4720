"""Logs a search to MLflow: a parent run, with a nested run for each trial.

A call to MLflow takes seconds, so a thread sends the trials in batches and no trial waits for it.
"""

import contextvars
import threading
import time
from dataclasses import replace
from typing import Any, Self
from uuid import uuid4

import pandas as pd
from prefect.runtime import flow_run

from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.report.search import search_figures
from prefect_hetero.report.text import count
from prefect_hetero.report.tracking.content import RunContent, search_content, trial_content
from prefect_hetero.report.tracking.task import link_to_run, prefect_tags
from prefect_hetero.storage.mlflow.block import MLflowTracking, server_of
from prefect_hetero.storage.mlflow.server import UnavailableError
from prefect_hetero.training.tuning.result import Direction, FinishedTrial

_BATCH_SECONDS = 15
_BATCH_TRIALS = 200
_STATUS = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED"}


class SearchTracker:
    """A `SearchListener`. Entering it starts the parent run, and leaving it ends that run.

    Only entering can fail, for a mistake such as a refused login. Later failures are warnings.

    Attributes:
        run_id: The parent run's id, or None while MLflow has not been reached.
    """

    def __init__(self, block: MLflowTracking, context: PlacementContext) -> None:
        self.run_id: str | None = None
        self._server, self._experiment, self._context = server_of(block), block.experiment, context
        self._key, self._metric = uuid4().hex, ""
        self._parent = RunContent(flow_run.name, {}, [], prefect_tags(), [])
        self._started_at = _now()
        # The listener's calls only append to this, and the thread only removes from its start.
        self._unsent: list[dict[str, Any]] = []
        self._url: str | None = None
        self._failure: Exception | None = None
        self._status, self._has_ended = "FAILED", threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._work], name="mlflow", daemon=True
        )

    def __enter__(self) -> Self:
        try:
            self._send([])
        except UnavailableError as error:
            self._note(error)
        self._thread.start()
        return self

    def started(self, total: int, metric: str, direction: Direction) -> None:
        self._metric, self._direction = metric, direction

    def trial_finished(self, trial: FinishedTrial) -> None:
        content, now = trial_content(trial, self._metric), _now()
        start = now - round(1000 * trial.seconds)
        key = f"{self._key}-{trial.number}"
        self._unsent.append(_entry(key, content, start, now, _STATUS[trial.state]))

    def finished(self, trials: pd.DataFrame, importances: dict[str, float]) -> None:
        search = search_figures(trials, importances, self._metric, self._direction)
        self._parent = replace(
            search_content(search), name=self._parent.name, tags=self._parent.tags
        )

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_cancelled = kind is not None and not issubclass(kind, Exception)
        self._status = "KILLED" if is_cancelled else "FAILED" if kind else "FINISHED"
        self._has_ended.set()
        if is_cancelled:
            # The thread sends what is left by itself, as a cancelled task must end at once.
            return
        while self._thread.is_alive():
            self._thread.join(0.1)
            self._context.check_cancelled()
        if self._failure:
            warn(
                f"{count(len(self._unsent), 'trial')} and the search's end could not be logged to "
                f"MLflow. The search and its model are not affected. {self._failure}"
            )
        if self.run_id:
            log_notice(f"The trials are nested in the MLflow run {self._url or self.run_id}")

    def _work(self) -> None:
        while not self._has_ended.wait(_BATCH_SECONDS):
            try:
                while self._unsent and not self._has_ended.is_set():
                    is_last = len(self._unsent) <= _BATCH_TRIALS
                    self._send(self._unsent[:_BATCH_TRIALS])
                    if is_last:
                        break
            except Exception as error:
                self._note(error)
        try:
            while len(self._unsent) > _BATCH_TRIALS:
                self._send(self._unsent[:_BATCH_TRIALS])
            self._send(self._unsent[:], self._status)
        except Exception as error:
            self._failure = error

    def _send(self, trials: list[dict[str, Any]], status: str | None = None) -> None:
        logged = self._server.call(
            "log_search",
            experiment=self._experiment,
            parent=_entry(self._key, self._parent, self._started_at, _now(), status),
            run_id=self.run_id,
            trials=trials,
            is_repeat=self._failure is not None,
        )
        del self._unsent[: len(trials)]
        is_first, self.run_id, self._failure = not self.run_id, logged["run_id"], None
        if is_first:
            self._url = self._server.run_url(logged["experiment_id"], logged["run_id"])
            link_to_run(self._url)

    def _note(self, error: Exception) -> None:
        is_first, self._failure = self._failure is None, error
        if is_first:
            reason = error if isinstance(error, HeteroError) else repr(error)
            warn(f"{reason} The search goes on, and its trials are logged once MLflow takes them.")


def _entry(
    key: str, content: RunContent, start: int, end: int, status: str | None
) -> dict[str, Any]:
    return {"key": key, "start": start, "end": end, "status": status, **vars(content)}


def _now() -> int:
    return int(time.time() * 1000)
