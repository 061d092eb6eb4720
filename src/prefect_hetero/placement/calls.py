"""Remote procedure calls to our plugins on the scheduler."""

import pickle
from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from distributed import Client, Scheduler, get_worker
from distributed.core import PooledRPCCall, rpc
from distributed.utils import sync

from prefect_hetero.errors import HeteroError

_TIMEOUT = 25


class SchedulerLost(HeteroError):
    """The scheduler does not answer."""


def serve(scheduler: Scheduler, plugin: object) -> None:
    """Let clients and workers call the plugin's methods. A `HeteroError` reaches the caller."""

    async def handle(call: bytes) -> bytes:
        name, args, kwargs = pickle.loads(call)
        try:
            result = getattr(plugin, name)(*args, **kwargs)
            return pickle.dumps((await result if isawaitable(result) else result, None))
        except HeteroError as error:
            return pickle.dumps((None, error))

    scheduler.handlers[_handler(type(plugin).__name__)] = handle


async def call_async(
    scheduler: rpc | PooledRPCCall, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method of a served plugin, named by its class: `RunStore.get_note`."""
    plugin, name = method.__qualname__.split(".")
    reply = await getattr(scheduler, _handler(plugin))(call=pickle.dumps((name, args, kwargs)))
    if reply is None:
        raise ConnectionError(f"it does not have our {plugin} yet")
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def call_scheduler(
    client: Client | None, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Make the call and wait, through the client or else through this thread's worker."""
    node: Any = client or get_worker()
    scheduler = node.scheduler
    if scheduler is None:
        raise SchedulerLost("The connection to the Dask scheduler is closed.")
    try:
        return sync(
            node.loop,
            lambda: call_async(scheduler, method, *args, **kwargs),
            callback_timeout=_TIMEOUT,
        )
    except OSError as error:
        raise SchedulerLost(
            f"The Dask scheduler at {scheduler.address} does not answer "
            f"({str(error) or 'timed out'}). Check that it is running, then run the flow again."
        ) from None


def _handler(plugin: str) -> str:
    return f"prefect_hetero_{plugin}"
