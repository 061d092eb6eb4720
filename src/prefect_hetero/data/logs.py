"""Where our tasks say what they did."""

import logging
from typing import Any

from prefect import get_run_logger
from prefect.exceptions import MissingContextError


def logger() -> Any:
    """Return the run's logger, or an ordinary one outside a run."""
    try:
        return get_run_logger()
    except MissingContextError:
        return logging.getLogger("prefect_hetero.data")
