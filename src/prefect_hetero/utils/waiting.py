"""Waiting for a condition, up to a deadline."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_STALL_SECONDS = 1


class Stopwatch:
    """Measures a wait, without the times in which the waiting thread was itself held up.

    A process that was stopped, or whose GIL was held, could not have heard an answer. So a long
    gap between two readings counts as a second. Read it more often than that.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self, expected: float = 0) -> float:
        """Return the seconds so far. `expected` is how long the caller meant to be away."""
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, expected + _STALL_SECONDS)
        return self._seconds


def wait_until(
    condition: Callable[[], T],
    timeout: float = math.inf,
    *,
    interval: float = 0.1,
    sleep: Callable[[float], object] = time.sleep,
    is_quick: bool = False,
) -> T:
    """Call `condition` until it gives a true value or `timeout` seconds have passed.

    Time for which a pause overruns, because this process was stalled, does not count.

    Args:
        condition: Called at least once, and once more at the deadline. It may raise to give up.
        timeout: Seconds to wait at most.
        interval: Seconds between calls.
        sleep: How to pause. A task passes `PlacementContext.sleep`, which ends on cancellation.
        is_quick: Whether `condition` is slow only if this process or the scheduler is stalled.
            That time then does not count either.

    Returns:
        The last value of `condition`, which is false if the time ran out.

    >>> wait_until(iter([0, 0, 7]).__next__, interval=0), wait_until(list, timeout=0)
    (7, [])
    """
    waited = Stopwatch()
    while not (value := condition()):
        if (left := timeout - waited.read(0 if is_quick else math.inf)) <= 0:
            break
        sleep(pause := min(interval, left))
        waited.read(pause)
    return value


async def async_wait_until(
    condition: Callable[[], T], timeout: float = math.inf, *, interval: float = 0.1
) -> T:
    """Wait as `wait_until` does, without blocking the event loop."""
    waited, pause = Stopwatch(), 0.0
    while not (value := condition()) and (left := timeout - waited.read(pause)) > 0:
        await asyncio.sleep(pause := min(interval, left))
    return value
