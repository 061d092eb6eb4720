"""The ways in which a training fails, and how XGBoost's errors are read and explained."""

import re

from xgboost.core import XGBoostError

from prefect_hetero.dataset.capacity import is_out_of_memory
from prefect_hetero.errors import HeteroError
from prefect_hetero.training.worker_group import WorkerLost

_NETWORK_WORDS = ("collective", "socket", "allreduce", "broken pipe", "connection", "nccl")
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: *|(- )?\[\S+:\d+\|[\d:]+\]: *")


class CollectiveTimeout(WorkerLost):
    """The ranks gave up waiting for each other, though no worker was lost."""

    remedy = "If a step of it can take that long on one worker, raise silence_seconds."


class CollectiveBroken(WorkerLost):
    """A connection between the ranks failed, though no worker was lost.

    That may pass. XGBoost gives up a socket call that a signal interrupts, even SIGCONT.
    """

    remedy = (
        "The GPU workers must be able to reach each other on any port; "
        "`prefect-hetero doctor` shows their interfaces."
    )


def first_line(error: BaseException) -> str:
    """Return XGBoost's message, without its timestamp, source position and C++ stack."""
    lines = _LOG_PREFIX.sub("", _message(error).strip()).splitlines()
    lines = [line.strip() for line in lines if line.strip()]
    return " ".join(line for line in lines[:2] if "candidate" not in line)


def is_peer_failure(error: BaseException) -> bool:
    """Return whether an error only reports that another rank is gone or does not answer."""
    message = _message(error).lower()
    is_network = isinstance(error, XGBoostError) and any(w in message for w in _NETWORK_WORDS)
    return is_network and not is_out_of_memory(error)


def explain(error: BaseException, nccl_timeout: int | None) -> BaseException:
    """Return the error to raise for a rank's error."""
    if not isinstance(error, XGBoostError):
        return error
    if not is_peer_failure(error):
        return HeteroError(f"XGBoost stopped: {first_line(error)}")
    if nccl_timeout and "timeout" in _message(error).lower():
        return CollectiveTimeout(f"The GPU workers waited over {nccl_timeout} s for each other.")
    return CollectiveBroken(f"Training was interrupted: {first_line(error).rstrip('.')}.")


def _message(error: BaseException) -> str:
    return str(error).partition("Stack trace:")[0]
