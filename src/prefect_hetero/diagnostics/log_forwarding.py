"""Catches what a run's work prints and logs on a worker, and passes it to the scheduler.

Such work has no Prefect context, and its worker may never have heard of the Prefect API. So the
flow's process fetches the lines and writes them to the log.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from dataclasses import astuple
from typing import Any, TextIO

from distributed import Worker, WorkerPlugin, get_worker
from distributed.utils import thread_state
from prefect.logging.handlers import APILogHandler, PrefectConsoleHandler

from prefect_hetero._compat.python_hooks import stdout_patch
from prefect_hetero.diagnostics.waits import WorkerSilent, register_on_workers
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.confinement import this_task_is_cancelled
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.ownership import annotation_of_dask_task
from prefect_hetero.placement.run_state import run_states
from prefect_hetero.run_store.log_buffer import LogLine, Throttle
from prefect_hetero.run_store.plugin import LINE

_RUN_LOGGERS = ("prefect.task_runs", "prefect.flow_runs")
_MACHINERY = ("prefect", "distributed", "asyncio", "httpx", "httpcore", "websockets")
_LONGEST_UNFINISHED = 2**16
# The modules that log the start and the end of every task.
_ROUTINE = ("task_engine", "task_body")

_lock = threading.RLock()
_redirected_runs: set[str] = set()


@contextmanager
def forwarding_logs() -> Iterator[dict[str, Throttle]]:
    """Listen for one run, and give its throttle for each task. Output still goes where it did."""
    logging.getLogger().addHandler(_handler)
    for name in _RUN_LOGGERS:
        logging.getLogger(name).addFilter(_keep_from_api)
    with _stdout:
        yield defaultdict(Throttle)


def redirect_output(context: PlacementContext) -> None:
    """Have workers forward their tasks' logs too, and show nothing that they forward.

    With no flow, there is no page in the UI that collects the logs. And a local worker writes to
    the same notebook or terminal as this process.
    """
    # The scheduler removes a plugin whose name contains a run's id when that run ends.
    name = f"prefect-hetero-output-{context.annotation.run}"
    with suppress(WorkerSilent):
        register_on_workers(context, _RedirectPlugin(context.annotation.run), name)


class _RedirectPlugin(WorkerPlugin):
    def __init__(self, run: str) -> None:
        self._run = run

    def setup(self, worker: Worker) -> None:
        _redirected_runs.add(self._run)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.addFilter(_keep_from_console)

    def teardown(self, worker: Worker) -> None:
        _redirected_runs.discard(self._run)


def _keep_from_console(record: logging.LogRecord) -> bool:
    if (writer := _writer()) is None or writer[0].run not in _redirected_runs:
        return True
    return record.name not in _RUN_LOGGERS and record.name.partition(".")[0] in _MACHINERY


def _is_routine(record: logging.LogRecord) -> bool:
    """Tracebacks and cancellations count too, as the process that submitted the task shows them."""
    return record.module in _ROUTINE and bool(
        record.levelno < logging.WARNING or record.exc_info or this_task_is_cancelled()
    )


def _writer() -> tuple[PlacementAnnotation, bool] | None:
    """Return the annotation of this thread's work, and whether that is a Prefect task itself."""
    annotation = annotation_of_dask_task()
    return (annotation, thread_state.key == annotation.task) if annotation else None


def _send(annotation: PlacementAnnotation, logger: str, level: int, text: str) -> None:
    worker = get_worker()
    text = text.encode(errors="backslashreplace").decode()
    line = LogLine(annotation.task, str(worker.name), logger, level, text, time.time())
    throttles = run_states[annotation.run].resource(forwarding_logs)
    with _lock:
        admitted = throttles[annotation.task].admit(line)
    if admitted:
        # On the worker's own stream, a line arrives before the message that its task has ended.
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
            is_redirected = annotation.run in _redirected_runs
            wanted = not in_prefect_task or (is_redirected and not _is_routine(record))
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
        writer = _writer()
        is_redirected = writer and writer[0].run in _redirected_runs
        written = len(text) if is_redirected else self._stream.write(text)
        if writer:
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
_stdout = stdout_patch(_Tee)
