"""The flow's thread that decides whether the scheduler is slow or gone.

No call to the scheduler has a time limit of its own. This thread ends them all, by giving up the
connection, once the scheduler has been silent for too long.
"""

import asyncio
import contextvars
import logging
import threading
from contextlib import suppress
from typing import Any, Self, cast

from prefect_hetero.diagnostics.monitor import Watched, announce, seconds_until_announced
from prefect_hetero.placement.calls import SchedulerLost, start_call
from prefect_hetero.run_store.records import Notice
from prefect_hetero.utils.waiting import Stopwatch

_PING_SECONDS = 0.5


class Watchdog:
    """Pings the scheduler until the context is left.

    Attributes:
        silence_seconds: How long the scheduler may leave a ping unanswered.
    """

    def __init__(self, connection: Watched, silence_seconds: float) -> None:
        self.silence_seconds = silence_seconds
        self._connection, self._client = connection, connection.context.client
        self._scheduler = cast(Any, self._client.scheduler)
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._watch], name="hetero-ping", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def _watch(self) -> None:
        try:
            while not self._stop.wait(_PING_SECONDS):
                self._wait_for_answer()
        except SchedulerLost as error:
            if not self._stop.is_set():
                self._connection.abandon(error)

    def _wait_for_answer(self) -> None:
        silence, is_announced = Stopwatch(), False
        name = f"The Dask scheduler at {self._connection.address}"
        with start_call(self._client, self._ping) as ping:
            while not (ping.wait() or self._stop.is_set()):
                seconds, limit = silence.read(), self.silence_seconds
                if seconds > limit:
                    raise SchedulerLost(
                        f"{name} has been silent for over {limit:g} s. Check that it is running, "
                        "then run the flow again; if it is only busy, raise silence_seconds."
                    )
                if not is_announced and seconds > seconds_until_announced(limit):
                    is_announced = True
                    text = f"{name} is silent. The run waits for it for up to {limit:g} s."
                    announce(Notice(logging.INFO, text))

    async def _ping(self) -> None:
        while self._client.status == "running":
            with suppress(OSError):
                await self._scheduler.identity(n_workers=0)
                return
            await asyncio.sleep(_PING_SECONDS)
