"""A plain Dask client that works on a cluster without pause, and notes any disturbance."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from distributed import Client, get_client, get_worker, rejoin, secede, wait
from distributed.utils import thread_state

PREFIX = "bystander"
_WAIT_SECONDS = 240


def _key() -> str:
    return f"{PREFIX}-{uuid.uuid4().hex}"


def _square(number: int) -> tuple[int, dict[str, Any]]:
    """Return the square, and any annotations and restrictions that this task was given."""
    time.sleep(0.05)
    own = get_worker().state.tasks[thread_state.key]
    return number**2, {**(own.annotations or {}), **(own.resource_restrictions or {})}


def _square_from_a_thread(number: int) -> tuple[int, dict[str, Any]]:
    """Submit through the worker's client, which the flows' tasks use too, and keep the future."""
    client = get_client()

    def submit_and_wait() -> Any:
        future = client.submit(_square, number, key=_key())
        time.sleep(1)
        return future.result()

    secede()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(submit_and_wait).result()
    rejoin()
    return result


class Bystander:
    """Works for as long as it is entered."""

    def __init__(self, address: str) -> None:
        self.jobs, self.problems = 0, []
        self._address, self._stop = address, threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(_WAIT_SECONDS)

    def _work(self) -> None:
        with Client(self._address, set_as_default=False) as client:
            # This result must outlive every flow.
            kept = client.submit(_square, 7, key=_key())
            while not self._stop.is_set():
                self.jobs += 1
                try:
                    self._run_job(client, kept)
                except BaseException as error:
                    self.problems.append(f"The plain Dask client got {error!r}.")
                    self._stop.wait(1)
                    kept = client.submit(_square, 7, key=_key())

    def _run_job(self, client: Client, kept: Any) -> None:
        workers = list(client.nthreads())
        preferred = {"workers": workers[self.jobs % len(workers)], "allow_other_workers": True}
        futures = [
            kept,
            client.submit(_square, self.jobs, key=_key()),
            client.submit(_square_from_a_thread, self.jobs, key=_key(), **preferred),
        ]
        with client.as_current():
            wait(futures, _WAIT_SECONDS)
        found = client.gather(futures)
        if found != [(49, {}), (self.jobs**2, {}), (self.jobs**2, {})]:
            self.problems.append(f"The plain Dask client's job {self.jobs} gave {found}.")
