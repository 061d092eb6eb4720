"""Values that each worker fetches once, and that never appear in a task graph."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import cloudpickle
from distributed import Client, get_worker

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.calls import call_scheduler
from prefect_hetero.placement.context import PlacementContext, current_context
from prefect_hetero.run_store.plugin import RunStore

T = TypeVar("T")

# The clients of the runs that this process started, by run.
flow_clients: dict[str, Client] = {}
# What else drops the things that this process keeps for a run.
on_forget: list[Callable[[str], None]] = []

_values: dict[str, dict[str, Any]] = {}
_sent: dict[str, set[str]] = {}
_lock = threading.RLock()


class Shared(Generic[T]):
    """A small handle to a secret or large value, valid until the run ends.

    The handle is what goes into a graph. Outside a run, it simply carries the value.
    """

    def __init__(self, value: T) -> None:
        self._store(cloudpickle.dumps(value), current_context())

    @classmethod
    def from_pickle(cls, data: bytes, context: PlacementContext) -> "Shared[Any]":
        shared = cls.__new__(cls)
        shared._store(data, context)
        return shared

    def _store(self, data: bytes, context: PlacementContext | None) -> None:
        self._run = context.annotation.run if context else ""
        # Salted, so that the digest of a short password does not give it away.
        self._digest = hashlib.sha256(self._run.encode() + data).hexdigest()
        self._inline = None if context else data
        if context and self._digest not in (sent := _sent.setdefault(self._run, set())):
            context.ask(RunStore.put_shared, self._digest, data)
            sent.add(self._digest)

    def get(self) -> T:
        """Return the value. All callers in a process get the same object: do not change it."""
        with _lock:
            values = _values.setdefault(self._run, {}) if self._run else {}
            if self._digest not in values:
                values[self._digest] = cloudpickle.loads(self._inline or self._fetch())
            value: T = values[self._digest]
            return value

    def _fetch(self) -> bytes:
        client = flow_clients.get(self._run)
        with suppress(ValueError):
            if client or get_worker():
                return bytes(call_scheduler(client, RunStore.get_shared, self._run, self._digest))
        raise HeteroError(
            "This lazy result needs credentials or a model that were kept only while its flow "
            "ran. Compute it, or write it out, inside the flow."
        )

    def __dask_tokenize__(self) -> str:
        return self._digest

    def __repr__(self) -> str:
        return f"<Shared {self._digest[:8]}>"


def forget_shared(run: str) -> None:
    """Drop what this process has cached for a run."""
    _values.pop(run, None)
    _sent.pop(run, None)
    for forget in on_forget:
        forget(run)
