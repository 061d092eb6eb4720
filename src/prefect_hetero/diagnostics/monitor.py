"""The flow's polling thread, which shows progress, passes on logs and detects a stalled cluster."""

import contextvars
import logging
import queue
import sys
import threading
import time
from contextlib import suppress
from typing import Protocol, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.stalls import Stall
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Notice, Progress, Status, Updates
from prefect_hetero.utils.waiting import Stopwatch, wait_until

# Everything that a run tells its user, from whatever process. The command line listens here.
news = logging.getLogger("prefect_hetero.news")
news.propagate = False
news.addHandler(logging.NullHandler())

_POLL_SECONDS = 0.25
_ANNOUNCE_WAIT_SECONDS = 2
_ANNOUNCE_SILENCE_SECONDS = 10
_LINE_SECONDS = 10
_LAST_UPDATE_SECONDS = 20
_LOST_SECONDS = 5
_CATCH_UP_SECONDS = 1


class Publisher(Protocol):
    """Sends what the monitor fetches on to Prefect."""

    def publish(self, updates: Updates, last: bool) -> None: ...


class Watched(Protocol):
    """A run's connection to its cluster."""

    context: PlacementContext
    address: str

    def abandon(self, error: Exception) -> None: ...

    def is_lost(self) -> bool: ...


class Monitor:
    """Asks the scheduler how the run is doing, until the context is left."""

    def __init__(self, connection: Watched, silence_seconds: float, publisher: Publisher) -> None:
        self._connection, self._context = connection, connection.context
        self._silence_seconds, self._publisher = silence_seconds, publisher
        self._notices_seen = 0
        self._stop = threading.Event()
        self._waiting_since: dict[tuple[str, str], float] = {}
        # It stands still while this process is stalled, and while the scheduler does not answer.
        self._clock = Stopwatch()
        self._stalled_since: dict[Stall, float] = {}
        self._announced: set[Stall] = set()
        self._display = _Terminal() if sys.stderr.isatty() else _Lines()
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self.use_this_context()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._watch], name="hetero", daemon=True
        )

    def use_this_context(self) -> None:
        """Log in the caller's context from now on. Jupyter chooses the output's cell by it."""
        self._variables = contextvars.copy_context()

    def catch_up(self) -> None:
        """Show what has happened so far, unless the scheduler is slow to say."""
        if self._thread.is_alive():
            self._requests.put(shown := threading.Event())
            shown.wait(_CATCH_UP_SECONDS)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._requests.put(threading.Event())
        with suppress(HeteroError):
            wait_until(self._has_ended, _LAST_UPDATE_SECONDS, interval=0, is_quick=True)
        if self._connection.is_lost():
            self._thread.join(_LOST_SECONDS)
        self._display.show({})

    def _has_ended(self) -> bool:
        self._thread.join(_POLL_SECONDS)
        if self._thread.is_alive():
            # The last update is worth waiting for a busy scheduler.
            self._context.workers()
        return not self._thread.is_alive()

    def _watch(self) -> None:
        try:
            last = False
            while not last:
                shown = threading.Event()
                with suppress(queue.Empty):
                    shown = self._requests.get(timeout=_POLL_SECONDS)
                last = self._stop.is_set()
                self._variables.run(self._poll, last)
                shown.set()
        except RuntimeError:
            # The client's event loop closes when the run stops waiting for this thread.
            if not self._stop.is_set():
                raise
        except HeteroError as error:
            if not self._stop.is_set():
                self._connection.abandon(error)

    def _poll(self, last: bool) -> None:
        status = self._context.ask(RunStore.status, self._notices_seen)
        self._show(status)
        self._publisher.publish(status.updates, last)
        self._check_workers(status.stalls)

    def _show(self, status: Status) -> None:
        self._notices_seen += len(status.notices)
        for notice in status.notices:
            announce(notice)
        self._display.show(status.progress)
        now = time.monotonic()
        since = {wait: self._waiting_since.get(wait, now) for wait in status.waiting}
        due = [wait for wait, start in since.items() if now - start > _ANNOUNCE_WAIT_SECONDS]
        for name, reason in due:
            announce(Notice(logging.INFO, f"{name or 'The flow'} is waiting for {reason}."))
        self._waiting_since = since | dict.fromkeys(due, float("inf"))

    def _check_workers(self, stalls: set[Stall]) -> None:
        now, limit = self._clock.read(), self._silence_seconds
        self._stalled_since = {stall: self._stalled_since.get(stall, now) for stall in stalls}
        self._announced &= stalls
        for stall, since in self._stalled_since.items():
            is_silent = stall.kind == "silent"
            patience = seconds_until_announced(limit) if is_silent else _ANNOUNCE_WAIT_SECONDS
            if now - since > min(patience, limit) and stall not in self._announced:
                self._announced.add(stall)
                announce(_notice_of(stall, limit))
            if now - since > limit and stall.kind != "busy":
                raise _error_of(stall, limit)


def seconds_until_announced(silence_seconds: float) -> float:
    """Return after how long a silence is logged."""
    return min(_ANNOUNCE_SILENCE_SECONDS, silence_seconds / 2)


def _notice_of(stall: Stall, limit: float) -> Notice:
    wait = f"The run waits for it for up to {limit:g} s."
    if stall.kind == "silent":
        return Notice(logging.INFO, f"The worker {stall.worker} is silent. {wait}")
    if stall.kind == "busy":
        wait = "The run's next tasks wait for those that are running."
    paused = f"Dask has paused the worker {stall.worker}, which is short of memory."
    return Notice(logging.WARNING, f"{paused} {wait}")


def _error_of(stall: Stall, limit: float) -> HeteroError:
    if stall.kind == "silent":
        return HeteroError(
            f"The worker {stall.worker} holds this run's work, but has been silent for over "
            f"{limit:g} s. Restart it; if it is only busy in code that holds the GIL, raise "
            "silence_seconds."
        )
    return HeteroError(
        f"This run needs the worker {stall.worker}, but Dask has kept it paused for over "
        f"{limit:g} s because it is short of memory. Restart it, raise its memory limit or use "
        "smaller partitions; to wait longer, raise silence_seconds."
    )


def announce(notice: Notice) -> None:
    """Tell the user, from the flow's process and without the scheduler."""
    news.log(notice.level, "%s", notice.text)
    if not notice.logged:
        run_logger().log(notice.level, "%s", notice.text)


class _Terminal:
    """Progress bars that leave nothing behind."""

    def __init__(self) -> None:
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._shown: dict[tuple[str, str], TaskID] = {}

    def show(self, progress: dict[str, Progress]) -> None:
        current = {(key, each.what): each for key, each in progress.items()}
        for name in self._shown.keys() - current.keys():
            self._bars.remove_task(self._shown.pop(name))
        for name, each in current.items():
            if name not in self._shown:
                self._shown[name] = self._bars.add_task(each.what, total=each.total, detail="")
            self._bars.update(self._shown[name], completed=each.done, detail=each.detail)
        if current:
            self._bars.start()
            self._bars.refresh()
        elif self._bars.live.is_started:
            self._bars.stop()


class _Lines:
    """A line now and then, for output that goes to a file."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def show(self, progress: dict[str, Progress]) -> None:
        if not progress:
            self._last = time.monotonic()
        elif time.monotonic() - self._last >= _LINE_SECONDS:
            self._last = time.monotonic()
            for each in progress.values():
                news.info("%s: %d of %d. %s", each.what, each.done, each.total, each.detail)
