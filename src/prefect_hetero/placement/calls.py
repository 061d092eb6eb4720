"""Calls to our plugin on the scheduler, from the flow's process or from a worker."""

import pickle
from typing import Any

from distributed import Client, get_worker
from distributed.utils import sync

from prefect_hetero.errors import HeteroError

HANDLER = "prefect_hetero"
_TIMEOUT = 25


class SchedulerLost(HeteroError):
    """The scheduler does not answer."""


def call_scheduler(
    client: Client | None, method: str, run: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a method of the plugin, through the client or else through this thread's worker."""
    node: Any = client or get_worker()
    scheduler = node.scheduler
    if scheduler is None:
        raise SchedulerLost("The connection to the Dask scheduler is closed.")
    call = pickle.dumps((method, run, args, kwargs))
    try:
        reply = sync(node.loop, getattr(scheduler, HANDLER), call=call, callback_timeout=_TIMEOUT)
    except OSError as error:
        raise SchedulerLost(
            f"The Dask scheduler at {scheduler.address} does not answer "
            f"({str(error) or 'timed out'}). Check that it is running, then run the flow again."
        ) from None
    succeeded, value = pickle.loads(reply)
    if not succeeded:
        raise value
    return value
