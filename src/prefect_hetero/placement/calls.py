"""Remote procedure calls to our plugins on the scheduler.

A call is sent once, and has no time limit of its own. It waits until it is answered, its
connection breaks, or the flow gives the run up because the scheduler has been silent for too long.
"""

import asyncio
import pickle
import weakref
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any, Generic, Self, TypeVar

from distributed import Client, Scheduler, Worker, get_worker
from distributed.comm import Comm
from distributed.core import PooledRPCCall, Status, rpc, send_recv
from distributed.utils import in_async_call

from prefect_hetero._compat.dask_comms import allow_stall
from prefect_hetero.errors import HeteroError

T = TypeVar("T")

# Stands in for Dask's own limits where only `silence_seconds` may decide.
STALL_SECONDS = 3600

_POLL_SECONDS = 0.1

# Why a flow has given up its connection, for all that is waiting on it.
abandoned: weakref.WeakKeyDictionary[Client | Worker, str] = weakref.WeakKeyDictionary()


class SchedulerLost(HeteroError):
    """The scheduler does not answer."""


def serve(scheduler: Scheduler, plugin: object) -> None:
    """Let clients and workers call the plugin's methods. A `HeteroError` reaches the caller."""

    async def handle(comm: Comm, call: bytes) -> bytes:
        allow_stall(comm, STALL_SECONDS)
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
    operation, call = _encode(method, args, kwargs)
    return _decode(method, await getattr(scheduler, operation)(call=call))


def call_scheduler(
    client: Client | None, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Make the call and wait, through the client or else through this thread's worker."""
    node = client or get_worker()
    with start_call(node, partial(_call, node, method, args, kwargs)) as call:
        return call.result()


@dataclass(frozen=True)
class Call(Generic[T]):
    """A coroutine on the event loop of a client or worker. Leaving the context cancels it."""

    node: Client | Worker
    future: futures.Future[T]

    def wait(self) -> bool:
        """Wait briefly, and say whether it has ended. Raise if the scheduler is gone."""
        if futures.wait([self.future], _POLL_SECONDS).done:
            return True
        _check_connected(self.node)
        return False

    def result(self) -> T:
        # In short steps, so that a cancellation can be raised in this thread.
        while not self.wait():
            pass
        try:
            return self.future.result()
        except (OSError, futures.CancelledError) as error:
            raise _lost(self.node, str(error)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(RuntimeError):
            self.future.cancel()


def start_call(node: Client | Worker, function: Callable[[], Coroutine[Any, Any, T]]) -> Call[T]:
    """Start a coroutine that talks to the scheduler, from any thread but the event loop's."""
    _check_connected(node)
    loop: Any = node.loop
    if in_async_call(loop):
        raise RuntimeError("Dask's event loop cannot wait for the scheduler.")
    coroutine = function()
    try:
        return Call(node, asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop))
    except RuntimeError as error:
        coroutine.close()
        raise _lost(node, str(error)) from None


async def _call(
    node: Any, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    operation, call = _encode(method, args, kwargs)
    _check_connected(node)
    address, comm = node.scheduler.address, None
    while comm is None:
        try:
            comm = await node.rpc.connect(address)
        except OSError:
            # Nothing has been sent yet, so trying again is safe.
            await asyncio.sleep(_POLL_SECONDS)
        except RuntimeError as error:
            raise _lost(node, str(error)) from None
    try:
        allow_stall(comm, STALL_SECONDS)
        return _decode(method, await send_recv(comm, op=operation, call=call))
    finally:
        node.rpc.reuse(address, comm)


def _check_connected(node: Client | Worker) -> None:
    if isinstance(node, Client):
        is_connected = node.status == "running" and node not in abandoned
    else:
        is_connected = node.status not in (Status.closed, Status.failed)
    if not is_connected:
        raise _lost(node)


def _lost(node: Client | Worker, reason: str = "") -> SchedulerLost:
    if node in abandoned:
        return SchedulerLost(abandoned[node])
    address = getattr(node.scheduler, "address", "")
    return SchedulerLost(
        f"The connection to the Dask scheduler{address and f' at {address}'} was lost"
        f"{reason and f' ({reason})'}. Check that it is running, then run the flow again."
    )


def _encode(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, bytes]:
    plugin, name = method.__qualname__.split(".")
    return _handler(plugin), pickle.dumps((name, args, kwargs))


def _decode(method: Callable[..., Any], reply: bytes | None) -> Any:
    if reply is None:
        raise ConnectionError(f"it does not have our {method.__qualname__.split('.')[0]} yet")
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def _handler(plugin: str) -> str:
    return f"prefect_hetero_{plugin}"
