"""Artifacts only describe a run, so one that cannot be created does not fail it."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.utils.urls import redact


@contextmanager
def optional_artifact(key: str) -> Iterator[None]:
    """Turn an error in building or publishing an artifact into a warning."""
    try:
        yield
    except Exception as error:
        run_logger().warning("The artifact %r could not be published: %s", key, redact(str(error)))
