"""The client that `prefect_dask.get_dask_client()` gives inside a run."""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

from distributed import Client, Security, get_worker

from prefect_hetero._compat.dask_client import current_client
from prefect_hetero.execution.code_upload import share_project
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import PlacementContext


def open_temporary_client(
    context: PlacementContext, inherited: Mapping[str, Any], /, **given: Any
) -> Any:
    """Return a context manager for a second client of the run's cluster.

    It is not the default client. If it were, the run and the worker's other tasks would submit
    through it too, and lose that work when it closes.
    """
    if given.get("address") or given.get("scheduler_file"):
        return Client(**{"set_as_default": False, **given})
    own = context.client
    options = {
        **inherited,
        "address": cast(Any, own.scheduler).address,
        "security": own.security if context.flow_client else _worker_identity(),
        "set_as_default": False,
        # `distributed.wait` and `as_completed` watch futures on the default client's event loop.
        "loop": None if given["asynchronous"] else own.loop,
    }
    client = Client(**options | given)
    return _open_async(client, context) if given["asynchronous"] else _open(client, context)


@contextmanager
def _open(client: Client, context: PlacementContext) -> Iterator[Client]:
    with client, _placed(client, context):
        yield client


@asynccontextmanager
async def _open_async(client: Client, context: PlacementContext) -> AsyncIterator[Client]:
    async with client:
        # For this coroutine only, so that `await distributed.wait(...)` uses the caller's loop.
        token = current_client.set(client)
        try:
            with _placed(client, context):
                yield client
        finally:
            current_client.reset(token)


@contextmanager
def _placed(client: Client, context: PlacementContext) -> Iterator[None]:
    """Place a flow's work on the CPU pool. A task's work is placed whichever client sends it."""
    if context.flow_client:
        confinement.flow_annotations[client] = context.annotation
        share_project(context.flow_client, client)
    try:
        yield
    finally:
        confinement.flow_annotations.pop(client, None)


def _worker_identity() -> Security:
    """Return TLS settings for a client on a worker, which may have only a worker's certificate."""
    security: Any = copy.copy(get_worker().security)
    if security.tls_worker_cert:
        security.tls_client_cert = security.tls_worker_cert
        security.tls_client_key = security.tls_worker_key
    return cast(Security, security)
