"""Keeps the data that a task's arguments point to in the cluster, until the task has ended."""

from collections.abc import Iterable
from typing import Any

from distributed import Future

from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.utils.waiting import wait_until


def hold(futures: Iterable[Future[Any]], context: PlacementContext) -> list[Future[Any]]:
    """Return new futures for the same keys, which outlast the given ones and their client."""
    client = context.client
    live = {future.key: future for future in futures if future.status != "cancelled"}
    held: dict[Any, Future[Any]] = {key: Future(key, client) for key in live}
    unknown = [key for key, each in live.items() if each.client is not client or not each.done()]

    def have_arrived() -> bool:
        unknown[:] = context.ask(PlacementPlugin.want, client.id, unknown)
        return not any(_is_on_its_way(live[key]) for key in unknown)

    if unknown and not have_arrived():
        # The scheduler takes longer over a large graph than over the task that needs its keys.
        wait_until(have_arrived, context.ask(PlacementPlugin.silence_seconds), interval=0.01)
    # A client that has a future for a key never submits that key, even if its data is gone.
    confinement.release(held.pop(key) for key in unknown if live[key].client is not client)
    return list(held.values())


def _is_on_its_way(future: Future[Any]) -> bool:
    # An asynchronous client sends nothing while its caller waits here.
    return future.status == "pending" and not future.client.asynchronous
