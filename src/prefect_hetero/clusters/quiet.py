"""Dask logs at INFO, and Prefect's handler prints all that reaches it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dask


def dask_log_level() -> str:
    """Return the level for a cluster that we start: the one in Dask's configuration, if any."""
    return str(dask.config.get("logging.distributed", "error")).upper()


@contextmanager
def quiet_dask() -> Iterator[None]:
    logger = logging.getLogger("distributed")
    before = logger.level
    logger.setLevel(dask_log_level())
    try:
        yield
    finally:
        logger.setLevel(before)
