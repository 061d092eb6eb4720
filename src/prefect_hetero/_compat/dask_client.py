"""Hooks into Dask's client, which has no plugins of its own.

All that a task submits must carry its placement. `dask.annotate` cannot do that, as dataframes
drop annotations. A `Client` subclass cannot either, as tasks get their client from Dask. Outside
our runs, each patch calls what it replaces and changes nothing.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import dask
from distributed import Client, Future, get_worker
from distributed.protocol import pickle as dask_pickle
from distributed.utils import SyncMethodMixin
from prefect_dask.client import PrefectDaskClient

from prefect_hetero._compat.verify import (
    private_imports,
    probing,
    require,
    takes_effect,
    unsupported,
)

with private_imports():
    from dask._expr import Expr, SingletonExpr
    from dask.dataframe.dask_expr._expr import Expr as FrameExpr
    from distributed.client import _current_client as current_client
    from distributed.client import done_callback
    from distributed.worker import _worker_cvar

require(
    "dask._expr:Expr._name",
    "distributed:Client._ensure_connected",
    "distributed:Client._graph_to_futures",
    "distributed:Client._send_to_scheduler",
    "distributed:Client._start._ensure_connected",
    "distributed:Client._stream_handlers",
    "distributed:Future._state",
    "distributed.client:FutureState.exception",
    "distributed:get_worker._worker_cvar",
)

Futures = dict[Any, Future[Any]]
SubmitGraph = Callable[[Expr], Futures]

_PROBE = "hetero-probe"
_HANDSHAKE_SECONDS = 2


@functools.cache
def on_graph(hook: Callable[[Client, Expr, SubmitGraph], Futures]) -> None:
    """Route every graph that a client submits through `hook(client, expression, submit)`."""
    stock = Client._graph_to_futures

    @functools.wraps(stock)
    def graph_to_futures(client: Client, expr: Expr, *args: Any, **kwargs: Any) -> Futures:
        def submit(expr: Expr) -> Futures:
            futures: Futures = stock(client, expr, *args, **kwargs)
            return futures

        if probing("Client._graph_to_futures"):
            with dask.annotate(**{_PROBE: True}):
                return submit(expr)
        return hook(client, expr, submit)

    Client._graph_to_futures = graph_to_futures  # type: ignore[method-assign,assignment]


@functools.cache
def before_waiting(hook: Callable[[], None]) -> None:
    """Call `hook` whenever a thread is about to block on a client, as `Future.result` does."""
    stock = SyncMethodMixin.sync

    @functools.wraps(stock)
    def sync(self: SyncMethodMixin, *args: Any, **kwargs: Any) -> Any:
        if not probing("SyncMethodMixin.sync"):
            hook()
        return stock(self, *args, **kwargs)

    SyncMethodMixin.sync = sync  # type: ignore[method-assign]


@functools.cache
def cache_expressions_by(find_owner: Callable[[], Hashable | None]) -> None:
    """Share equal expressions only among the work of one owner.

    Dask hands out any live expression of the same name. One that another task or run made would
    bring that one's futures along, which are released when it ends.
    """
    stock: Any = SingletonExpr.__new__
    expressions: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()

    @functools.wraps(stock)
    def new(cls: type[Expr], *args: Any, **kwargs: Any) -> Expr:
        owner = None if probing("SingletonExpr.__new__") else find_owner()
        if owner is None or cls.__init__ is not object.__init__:
            return stock(cls, *args, **kwargs)  # type: ignore[no-any-return]
        made: Expr = Expr.__new__(cls, *args, **kwargs)
        return expressions.setdefault((owner, cls, made._name), made)

    SingletonExpr.__new__ = staticmethod(new)  # type: ignore[method-assign]


@functools.cache
def on_pickle(hook: Callable[..., bytes]) -> None:
    """Route Dask's pickling through `hook(dumps, value, ...)`.

    Dask pickles a function of an importable module by its name alone, and has no setting for that.
    """
    stock = dask_pickle.dumps

    @functools.wraps(stock)
    def dumps(value: Any, **options: Any) -> Any:
        return stock(value, **options) if probing("pickle.dumps") else hook(stock, value, **options)

    dask_pickle.dumps = dumps  # type: ignore[assignment]


def check_patches(client: Client) -> None:
    """Confirm, on a client that nothing uses yet, that the four patches above take effect.

    The graphs are caught before they are sent, so the cluster runs nothing.
    """
    work = dask.delayed(abs, pure=False)
    calls: dict[str, Callable[[], object]] = {
        "Client.submit": lambda: client.submit(abs, 0, pure=False),
        "Client.map": lambda: client.map(abs, [0], pure=False),
        "Client.get": lambda: client.get({_PROBE: (abs, 0)}, _PROBE, sync=False),
        "Client.compute": lambda: client.compute(work(0)),
        "Client.persist": lambda: client.persist(work(0)),
    }
    for caller, call in calls.items():
        with _unsent_graphs(client) as graphs, takes_effect("Client._graph_to_futures", caller):
            call()
            if not graphs or any(_PROBE not in graph["annotations"].data for graph in graphs):
                raise unsupported(f"{caller} no longer sends annotations to the scheduler")
    with _unsent_graphs(client), takes_effect("pickle.dumps", "Client.submit"):
        calls["Client.submit"]()
    with takes_effect("SyncMethodMixin.sync", "Client.gather"):
        client.gather([])
    with takes_effect("SingletonExpr.__new__", "A dataframe expression"):
        _ProbeExpr()


class _ProbeExpr(FrameExpr):
    pass


@contextmanager
def _unsent_graphs(client: Client) -> Iterator[list[dict[str, Any]]]:
    graphs: list[dict[str, Any]] = []
    send = client._send_to_scheduler
    vars(client)["_send_to_scheduler"] = lambda message: (
        graphs.append(message) if message["op"] == "update-graph" else send(message)
    )
    try:
        yield graphs
    finally:
        del vars(client)["_send_to_scheduler"]


def send_to_scheduler(client: Client, message: dict[str, Any]) -> None:
    """Send a message on the client's stream, where it stays in order with the client's graphs."""
    client._send_to_scheduler(message)


def on_scheduler_message(client: Client, operation: str, handler: Callable[..., None]) -> None:
    """Handle a kind of message that a scheduler plugin sends on the client's stream."""
    client._stream_handlers[operation] = handler


def when_done(future: Future[Any], callback: Callable[[], None]) -> None:
    """Call `callback` on the client's event loop.

    `add_done_callback` uses one thread for the whole process, which any other callback can block.
    """
    Context().run(future.client.loop.add_callback, done_callback, future, lambda _: callback())


def error_of(future: Future[Any]) -> BaseException | None:
    """Return why a future failed or was cancelled, without its client's loop, which may be gone."""
    return future._state.exception if future._state else None


def worker_only_context() -> Context:
    """Return a context in which only `get_worker()` is known, and nothing of another task's."""
    variables = Context()
    variables.run(_worker_cvar.set, get_worker())
    return variables


class HandshakeTimeoutClient(PrefectDaskClient):
    """Dask's time limit covers opening a connection, but not the wait for its first answer."""

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        limit = timeout and timeout + _HANDSHAKE_SECONDS
        await asyncio.wait_for(super()._ensure_connected(timeout), limit)


__all__ = ["Expr", "current_client"]
