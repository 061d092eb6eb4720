"""Waits that are logged and have a limit, in which only the other side's own delay counts."""

import asyncio
import contextvars
import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from distributed import Client, Worker, WorkerPlugin
from distributed.comm import CommClosedError
from distributed.utils import has_arg

from prefect_hetero.diagnostics.progress import log_notice, run_logger
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.calls import start_call
from prefect_hetero.placement.confinement import free_slot
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import WorkerInfo
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.utils.waiting import Stopwatch, wait_until

T = TypeVar("T")

_ANNOUNCE_SECONDS = 5
_RETRY_SECONDS = 0.5


class WorkerSilent(HeteroError):
    """A worker has not answered within the run's limit."""


@contextmanager
def logged_if_slow(what: str) -> Iterator[None]:
    """Log a wait that has a limit of its own, and during which there may be no scheduler to ask."""
    arguments = [run_logger().info, "Waiting for %s.", what]
    timer = threading.Timer(_ANNOUNCE_SECONDS, contextvars.copy_context().run, arguments)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def wait_logged(
    context: PlacementContext,
    condition: Callable[[], T],
    seconds: float,
    what: str | Callable[[], str],
    interval: float = 0.1,
) -> T:
    """Wait as `wait_until` does, for a condition that asks the scheduler, and log a long wait."""
    waited, is_logged = Stopwatch(), False

    def sleep(pause: float) -> None:
        nonlocal is_logged
        if not is_logged and waited.read() > min(_ANNOUNCE_SECONDS, seconds / 2):
            is_logged = True
            log_notice(f"Waiting for up to {seconds:g} s for {what() if callable(what) else what}.")
        context.sleep(pause)

    return wait_until(condition, seconds, interval=interval, sleep=sleep, is_quick=True)


def ask_workers(
    context: PlacementContext,
    addresses: Iterable[str],
    function: Callable[..., Any],
    *args: Any,
    min_seconds: float = 0,
) -> dict[str, Any]:
    """Call a function as `Client.run` does, until each worker has answered or left the cluster.

    The function must be safe to repeat: that happens if a connection breaks. A worker has
    `silence_seconds` to answer, or `min_seconds` if that is more.
    """
    client, seconds = context.client, _limit(context, min_seconds)
    silent: list[WorkerInfo] = []
    free_slot()
    with ExitStack() as stack:
        calls = {
            at: stack.enter_context(start_call(client, partial(_run, client, at, function, args)))
            for at in addresses
        }

        def all_answered() -> bool:
            if all(call.wait() for call in calls.values()):
                return True
            silent[:] = [
                worker
                for worker in context.workers()
                if worker.address in calls and not calls[worker.address].future.done()
            ]
            return not silent

        if not wait_logged(context, all_answered, seconds, lambda: _answer_of(silent), 0):
            raise _silence_of(silent, seconds)
        outcomes = {at: call.result() for at, call in calls.items() if call.future.done()}
    for _, error in outcomes.values():
        if error:
            raise error
    return {at: answer for at, (answer, _) in outcomes.items()}


def register_on_workers(
    context: PlacementContext, plugin: WorkerPlugin, name: str | None = None, min_seconds: float = 0
) -> None:
    """Register a plugin, and wait as `ask_workers` does. It must be safe to set up twice."""
    client, seconds = context.client, _limit(context, min_seconds)

    async def register() -> OSError | None:
        sent = plugin
        while True:
            try:
                await client.register_plugin(sent, name=name)
                return None
            except OSError as error:
                if not _is_connection_error(error):
                    return error
                # Dask gives up on all workers if one dies, but counts the plugin as registered.
                sent = copy.copy(plugin)
                sent.idempotent = False
                await asyncio.sleep(_RETRY_SECONDS)

    def silent() -> list[WorkerInfo]:
        workers, heard = context.workers(), context.ask(PlacementPlugin.responsive)
        return [worker for worker in workers if worker.address not in heard]

    def is_done() -> bool:
        if not call.wait():
            # This holds the clock while it is the scheduler that does not answer.
            context.workers()
        return call.future.done()

    free_slot()
    # It is never cancelled, so that a worker which wakes later still gets the plugin.
    call = start_call(client, register)
    if not wait_logged(context, is_done, seconds, lambda: _answer_of(silent()), 0):
        raise _silence_of(silent(), seconds)
    if error := call.result():
        raise error


def _is_connection_error(error: OSError) -> bool:
    """Tell Dask's errors from a plugin's own. A failed connect has no class of its own."""
    return isinstance(error, CommClosedError | ConnectionError) or "trying to connect" in str(error)


def _limit(context: PlacementContext, min_seconds: float) -> float:
    return max(context.ask(PlacementPlugin.silence_seconds), min_seconds)


def _answer_of(silent: list[WorkerInfo]) -> str:
    return f"an answer from {', '.join(worker.name for worker in silent) or 'the workers'}"


def _silence_of(silent: list[WorkerInfo], seconds: float) -> WorkerSilent:
    if not silent:
        return WorkerSilent(
            f"A worker has not taken the run's settings in {seconds:g} s, though all are running. "
            "See their logs, or raise silence_seconds."
        )
    return WorkerSilent(
        f"The {silent[0].pool.upper()} worker {silent[0].name} has been silent for over "
        f"{seconds:g} s. Restart it; if it is only busy in code that holds the GIL, raise "
        "silence_seconds."
    )


async def _run(
    client: Client, address: str, function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Any, Exception | None]:
    while True:
        with suppress(OSError):
            answers = await client.run(_outcome, function, args, workers=[address])
            outcome: tuple[Any, Exception | None] = answers[address]
            return outcome
        await asyncio.sleep(_RETRY_SECONDS)


async def _outcome(
    function: Callable[..., Any], args: tuple[Any, ...], dask_worker: Worker
) -> tuple[Any, Exception | None]:
    """Return the function's error, so that it is not taken for that of a connection."""
    try:
        extra = {"dask_worker": dask_worker} if has_arg(function, "dask_worker") else {}
        answer = function(*args, **extra)
        return await answer if isawaitable(answer) else answer, None
    except Exception as error:
        return None, error
