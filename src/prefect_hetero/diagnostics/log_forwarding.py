"""Catches what a run's work prints and logs on a worker, and passes it to the scheduler.

Such work has no Prefect context, and its worker may never have heard of the Prefect API. So the
flow's process fetches the lines and writes them to the log.
"""

import functools
import logging
import sys
import threading
import time
from contextlib import suppress
from contextvars import Context
from dataclasses import astuple
from typing import Any, TextIO

from distributed import get_worker
from distributed.utils import thread_state
from prefect.logging.handlers import APILogHandler

from prefect_hetero.placement.annotation import APPLIED, PlacementAnnotation
from prefect_hetero.run_store.log_buffer import LogLine, Throttle
from prefect_hetero.run_store.plugin import LINE

_RUN_LOGGERS = ("prefect.task_runs", "prefect.flow_runs")
_MACHINERY = ("prefect", "distributed", "asyncio", "httpx", "httpcore", "websockets")
_LONGEST_UNFINISHED = 2**16

_lock = threading.RLock()


def install() -> None:
    """Start listening in this process. All that is written still goes where it did."""
    logging.getLogger().addHandler(_handler)
    for name in _RUN_LOGGERS:
        logging.getLogger(name).addFilter(_keep_from_api)
    if sys.stdout is not None and not isinstance(sys.stdout, _Tee):
        sys.stdout = _Tee(sys.stdout)


def _writer() -> tuple[PlacementAnnotation, bool] | None:
    """Return the label of the work in this thread, and whether that is a Prefect task itself."""
    if key := getattr(thread_state, "key", None):
        with suppress(ValueError, KeyError, TypeError):
            annotations = get_worker().state.tasks[key].annotations or {}
            annotation = PlacementAnnotation.from_dict(annotations[APPLIED])
            return annotation, key == annotation.task
    return None


@functools.lru_cache(maxsize=1024)
def _throttle(run: str, task: str) -> Throttle:
    return Throttle()


def _send(annotation: PlacementAnnotation, logger: str, level: int, text: str) -> None:
    worker = get_worker()
    text = text.encode(errors="backslashreplace").decode()
    line = LogLine(annotation.task, str(worker.name), logger, level, text, time.time())
    with _lock:
        admitted = _throttle(annotation.run, annotation.task).admit(line)
    if admitted:
        # On the worker's own stream, a line arrives before the news that its task has ended.
        message = {"op": LINE, "run": annotation.run, "line": astuple(admitted)}
        Context().run(worker.loop.add_callback, worker.batched_send, message)


def _keep_from_api(record: logging.LogRecord) -> bool:
    """A run logger that was passed into Dask work would write to the worker's default server."""
    if (writer := _writer()) and not writer[1]:
        record.send_to_api = False
    return True


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (writer := _writer()) is None:
            return
        annotation, in_prefect_task = writer
        if record.name in _RUN_LOGGERS:
            wanted = not in_prefect_task
        else:
            wanted = record.name.partition(".")[0] not in _MACHINERY and not (
                in_prefect_task and _prefect_sends(logging.getLogger(record.name))
            )
        try:
            if wanted:
                _send(annotation, record.name, record.levelno, self.format(record))
        except Exception:
            self.handleError(record)


def _prefect_sends(logger: logging.Logger | None) -> bool:
    """Say whether PREFECT_LOGGING_EXTRA_LOGGERS covers this logger."""
    return logger is not None and (
        any(isinstance(handler, APILogHandler) for handler in logger.handlers)
        or _prefect_sends(logger.parent)
    )


class _Tee:
    """Standard output, which also forwards each whole line that a run's work writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        if writer := _writer():
            key, begun = getattr(self._unfinished, "line", (None, ""))
            text = begun + text if key == thread_state.key else text
            whole, _, rest = text.rpartition("\n")
            self._unfinished.line = (thread_state.key, rest[-_LONGEST_UNFINISHED:])
            if whole.strip():
                _send(writer[0], "", logging.INFO, whole)
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_handler = _Forwarder()
