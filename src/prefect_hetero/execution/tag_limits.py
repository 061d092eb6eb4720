"""Knows which tags have a concurrency limit, so that tasks with other tags need not ask.

Prefect's request for a slot writes to the database even if there is no limit. A server on SQLite
refuses that write while it records the states of many tasks. A task then backs off for up to a
minute, with its GPU idle, and crashes.
"""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Sequence

from prefect.client.schemas.responses import GlobalConcurrencyLimitResponse

ReadPage = Callable[[int, int], Sequence[GlobalConcurrencyLimitResponse]]

# The most that Prefect's API gives in one answer.
_PAGE = 200
# A list is read again well before it expires, so that a stream of tasks never waits for it.
_REFRESH_SECONDS = 1.5
_EXPIRY_SECONDS = 4
_LOOKUP_SECONDS = 20

logger = logging.getLogger(__name__)


def active_limits(read_page: ReadPage) -> frozenset[str] | None:
    """Return the names of a server's active limits, or None if they changed between two pages."""
    limits = list(page := read_page(_PAGE, 0))
    while len(page) == _PAGE:
        # Pages overlap by one, as a deletion would move a limit to a page that has been read.
        page = read_page(_PAGE, len(limits) - 1)
        if not page or page[0].name != limits[-1].name:
            return None
        limits += page[1:]
    return frozenset(limit.name for limit in limits if limit.active)


class TagLimits:
    """One run's list of its server's limits, on one worker. It is read only while tasks ask."""

    def __init__(self, read_page: ReadPage, clock: Callable[[], float] = time.monotonic) -> None:
        self._read_page, self._clock = read_page, clock
        self._names: frozenset[str] = frozenset()
        self._read_at = float("-inf")
        self._has_failed = False
        self._lookup: threading.Thread | None = None
        self._lock = threading.Lock()

    def may_limit(self, names: Sequence[str], wait: bool) -> bool | None:
        """Say whether any of these limits may exist. Without `wait`, None means "not yet known"."""
        with self._lock:
            age = self._clock() - self._read_at
            if age > _REFRESH_SECONDS and not self._lookup:
                run = contextvars.copy_context().run
                thread = threading.Thread(target=run, args=[self._read], daemon=True)
                thread.start()
                self._lookup = thread
            lookup = self._lookup
            if self._has_failed or age <= _EXPIRY_SECONDS:
                return self._lists(names)
        if not wait:
            return None
        assert lookup is not None
        lookup.join(_LOOKUP_SECONDS)
        with self._lock:
            self._has_failed |= self._lookup is lookup
            return self._lists(names)

    def _lists(self, names: Sequence[str]) -> bool:
        return self._has_failed or not self._names.isdisjoint(names)

    def _read(self) -> None:
        try:
            names = active_limits(self._read_page)
        except Exception as error:
            logger.debug("Could not list the concurrency limits: %s", type(error).__name__)
            names = None
        with self._lock:
            self._names, self._has_failed = names or frozenset(), names is None
            self._read_at, self._lookup = self._clock(), None
