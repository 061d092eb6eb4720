"""The owner's side of scaling: a thread that starts and stops units as the scheduler orders."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from prefect_hetero.clusters.adaptive.plugin import SCALING, Orders, Report, Sizer
from prefect_hetero.clusters.adaptive.policy import Limits
from prefect_hetero.clusters.rpc import Line
from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.errors import HeteroError, PlacementError

_STEP_SECONDS = 0.5
_INQUIRY_SECONDS = 3
_RETRY_SECONDS = 20
_STOP_SECONDS = 60

logger = logging.getLogger("prefect_hetero.scaling")


@dataclass(frozen=True)
class Trouble:
    """What keeps a unit from joining, and whether waiting is pointless."""

    text: str
    fatal: bool = False


class Platform(Protocol):
    """Where units run."""

    def units(self) -> dict[str, str]:
        """Return the pool of each unit that has been started and not stopped, oldest first."""

    def start(self, pool: str, count: int) -> None:
        """Start further units. They may join later."""

    def stop(self, unit: str) -> None:
        """Remove a unit, whose workers are retired or have never joined."""

    def trouble(self, unit: str) -> Trouble | None:
        """Look into a unit that has no worker."""


class Scaler:
    """Keeps a platform's units in step with the scheduler's demand.

    Args:
        idle_seconds: How long a surplus unit may be idle.
        patience: How long a unit may be without a worker before it is replaced.
    """

    def __init__(
        self,
        line: Line,
        platform: Platform,
        limits: dict[str, Limits],
        idle_seconds: float,
        patience: float,
    ) -> None:
        self._line, self._platform, self._limits = line, platform, limits
        self._idle_seconds, self._patience = idle_seconds, patience
        self._missing_since: dict[str, float] = {}
        self._troubles: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}
        self._inquired_at = 0.0

    def fill(self) -> None:
        """Start each pool's minimum and wait for it. The first failure is final."""
        deadline = time.monotonic() + self._patience
        told: set[str] = set()
        while True:
            orders, units = self._ask_until(deadline)
            for pool, count in orders.start.items():
                self._platform.start(pool, count)
            late = [u for u, n in orders.joined.items() if n < self._limits[units[u]].workers]
            if not (late or orders.start):
                return
            expired = time.monotonic() >= deadline
            if expired or self._inquiry_is_due():
                found = list(filter(None, map(self._platform.trouble, late)))
                if fatal := next((trouble for trouble in found if trouble.fatal), None):
                    raise PlacementError(f"A worker failed to start. {fatal.text}")
                if late and expired:
                    reason = found[0].text if found else f"{late[0]} runs, but has not connected."
                    raise PlacementError(
                        f"{len(late)} of the cluster's {len(units)} workers did not join within "
                        f"{self._patience:g} s. {reason} Change the cluster's Block, or raise "
                        "wait_seconds."
                    )
                for text in {trouble.text for trouble in found} - told:
                    told.add(text)
                    run_logger().info("%s", text)
            time.sleep(_STEP_SECONDS / 5)

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()

        def repeat() -> None:
            while not stop.wait(_STEP_SECONDS):
                try:
                    self._step()
                except Exception as error:
                    # The run hears of a lost scheduler by itself, and the next step may succeed.
                    level = logging.DEBUG if isinstance(error, OSError) else logging.WARNING
                    logger.log(level, "The pools could not be scaled: %s", error)
                    stop.wait(_INQUIRY_SECONDS)

        thread = threading.Thread(target=repeat, name="hetero-scaler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_STOP_SECONDS)

    def _step(self) -> None:
        orders, units = self._ask()
        for unit in orders.stop:
            self._platform.stop(unit)
            self._announce(f"Retired {unit}, which the {units[unit].upper()} pool no longer needs.")
        now = time.monotonic()
        self._missing_since = {
            unit: self._missing_since.get(unit, now) for unit, n in orders.joined.items() if not n
        }
        short = {*orders.start, *(units[unit] for unit in self._missing_since)}
        self._troubles = {pool: text for pool, text in self._troubles.items() if pool in short}
        for pool, count in orders.start.items():
            if now >= self._retry_at.get(pool, 0):
                had = list(units.values()).count(pool)
                self._announce(f"The {pool.upper()} pool grows from {had} to {had + count}.")
                self._grow(pool, count)
        if self._missing_since and self._inquiry_is_due():
            for unit, since in self._missing_since.items():
                self._look_into(unit, units[unit], overdue=now - since > self._patience)

    def _grow(self, pool: str, count: int) -> None:
        try:
            self._platform.start(pool, count)
        except HeteroError as error:
            self._troubles[pool] = f"The {pool.upper()} pool cannot grow. {error}"
            self._retry_at[pool] = time.monotonic() + _RETRY_SECONDS

    def _look_into(self, unit: str, pool: str, overdue: bool) -> None:
        if trouble := self._platform.trouble(unit):
            self._troubles[pool] = trouble.text
        if overdue or (trouble and trouble.fatal):
            self._troubles.setdefault(pool, f"{unit} did not join within {self._patience:g} s.")
            self._retry_at[pool] = time.monotonic() + _RETRY_SECONDS
            self._platform.stop(unit)

    def _inquiry_is_due(self) -> bool:
        if due := time.monotonic() - self._inquired_at >= _INQUIRY_SECONDS:
            self._inquired_at = time.monotonic()
        return due

    def _ask(self) -> tuple[Orders, dict[str, str]]:
        units = self._platform.units()
        report = Report(self._limits, units, self._idle_seconds, self._troubles)
        return self._call(Sizer.step, report), units

    def _ask_until(self, deadline: float) -> tuple[Orders, dict[str, str]]:
        while True:
            try:
                return self._ask()
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise HeteroError(
                        f"The scheduler at {self._line.address} stopped answering while its "
                        f"workers started ({error}). See its log."
                    ) from None
            time.sleep(_STEP_SECONDS)

    def _announce(self, text: str) -> None:
        logger.debug("%s", text)
        with suppress(OSError):
            self._call(Sizer.announce, text)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        reply = self._line.call(SCALING, call=pickle.dumps((method.__name__, arguments)))
        if reply is None:
            raise ConnectionError("it listens, but has not finished starting")
        return pickle.loads(reply)
