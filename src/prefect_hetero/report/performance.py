"""Records Dask's performance report for a run."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import distributed
import fsspec

from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.utils.urls import redact

NAME = "dask-performance-{timestamp}.html"


def report_path(path: str, now: datetime) -> str:
    """Return a report's path. For a folder, that is a file with a UTC timestamp in its name.

    >>> report_path("reports/", datetime(2026, 3, 1, 2, 30, tzinfo=UTC))
    'reports/dask-performance-20260301T023000Z.html'
    """
    if path.endswith("/") or os.path.isdir(path):
        path = f"{path.rstrip('/')}/{NAME}"
    return path.replace("{timestamp}", f"{now.astimezone(UTC):%Y%m%dT%H%M%SZ}")


@contextmanager
def recorded(path: str, write: Callable[[str, bytes], None] | None = None) -> Iterator[None]:
    """Record the cluster's activity inside the context. A failure to write it is only logged."""
    path = report_path(os.fspath(path), datetime.now(UTC))
    with tempfile.TemporaryDirectory() as scratch:
        temporary, recording = Path(scratch, "report.html"), ExitStack()
        recording.enter_context(distributed.performance_report(str(temporary)))
        try:
            yield
        finally:
            try:
                recording.close()
                (write or _write)(path, temporary.read_bytes())
            except Exception as error:
                hint = " Install bokeh on the scheduler." * isinstance(error, ImportError)
                text = f"Dask's performance report could not be written: {error}.{hint}"
                run_logger().warning("%s", redact(text))
            else:
                run_logger().info("Dask's performance report is in %s", redact(path))


def _write(path: str, content: bytes) -> None:
    with fsspec.open(path, "wb", compression="infer") as file:
        file.write(content)
