"""Timeouts for native calls that have none."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_CHECKS = 20


class Stalled(Exception):
    """The call made no progress. Its thread is left behind, as nothing can interrupt it."""


def collect_with_timeout(produce: Callable[[], Iterable[T]], seconds: float) -> list[T]:
    """Return all the items produced, or raise `Stalled` if none arrives for `seconds`.

    The timeout is on inactivity, so a long listing or a large read may take any time.
    """
    items: list[T] = []
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def run() -> None:
        try:
            for item in produce():
                if abandoned.is_set():
                    return
                items.append(item)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)
        except BaseException as panic:
            # A Rust panic is not an Exception, and would bypass every handler on a worker.
            outcome.put(RuntimeError(f"hdfs-native failed: {panic}"))

    threading.Thread(target=run, name="hdfs-call", daemon=True).start()
    seen, silent = 0, 0
    try:
        while silent < _CHECKS:
            try:
                error = outcome.get(timeout=seconds / _CHECKS)
            except queue.Empty:
                seen, silent = len(items), (silent + 1 if len(items) == seen else 0)
                continue
            if error:
                raise error
            return items
        raise Stalled
    finally:
        abandoned.set()


def call_with_timeout(seconds: float, function: Callable[[*Args], T], *args: *Args) -> T:
    """Return the function's result, or raise `Stalled` if it takes longer than `seconds`."""
    return collect_with_timeout(lambda: [function(*args)], seconds)[0]
