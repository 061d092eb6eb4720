"""Waiting for a condition, up to a deadline."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T],
    timeout: float = math.inf,
    *,
    interval: float = 0.1,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Call `condition` until it gives a true value or `timeout` seconds have passed.

    Args:
        condition: Called at least once, and once more at the deadline. It may raise to give up.
        timeout: Seconds to wait at most.
        interval: Seconds between calls.
        sleep: How to pause. A task passes `PlacementContext.sleep`, which ends on cancellation.

    Returns:
        The last value of `condition`, which is false if the time ran out.

    >>> wait_until(iter([0, 0, 7]).__next__, interval=0), wait_until(list, timeout=0)
    (7, [])
    """
    pauses = _pauses(time.monotonic() + timeout, interval)
    while not (value := condition()) and (pause := next(pauses, None)) is not None:
        sleep(pause)
    return value


async def async_wait_until(
    condition: Callable[[], T], timeout: float = math.inf, *, interval: float = 0.1
) -> T:
    """Wait as `wait_until` does, without blocking the event loop."""
    pauses = _pauses(time.monotonic() + timeout, interval)
    while not (value := condition()) and (pause := next(pauses, None)) is not None:
        await asyncio.sleep(pause)
    return value


def _pauses(deadline: float, interval: float) -> Iterator[float]:
    while (left := deadline - time.monotonic()) > 0:
        yield min(interval, left)
