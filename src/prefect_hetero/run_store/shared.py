"""Values that each worker fetches once, and that never appear in a task graph."""

import hashlib
import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import cloudpickle
from distributed import get_worker

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.calls import call_scheduler
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.run_state import run_states
from prefect_hetero.run_store.plugin import RunStore

T = TypeVar("T")

_lock = threading.RLock()


@dataclass
class _Cache(AbstractContextManager["_Cache"]):
    """The values that this process has fetched for a run, and those it has sent, by digest."""

    fetched: dict[str, Any] = field(default_factory=dict)
    sent: set[str] = field(default_factory=set)

    def __exit__(self, *_: object) -> None:
        self.fetched.clear()


class Shared(Generic[T]):
    """A small handle to a secret or large value, valid until the run ends.

    The handle is what goes into a graph. Outside a run, it simply carries the value.
    """

    def __init__(self, value: T) -> None:
        data, context = cloudpickle.dumps(value), current_context()
        self._run = context.annotation.run if context else ""
        # Salted, so that the digest of a short password does not give it away.
        self._digest = hashlib.sha256(self._run.encode() + data).hexdigest()
        self._inline = None if context else data
        if context and self._digest not in (sent := run_states[self._run].resource(_Cache).sent):
            context.ask(RunStore.put_shared, self._digest, data)
            sent.add(self._digest)

    def get(self) -> T:
        """Return the value. All callers in a process get the same object: do not change it."""
        with _lock:
            values = run_states[self._run].resource(_Cache).fetched if self._run else {}
            if self._digest not in values:
                values[self._digest] = cloudpickle.loads(self._inline or self._fetch())
            value: T = values[self._digest]
            return value

    def _fetch(self) -> bytes:
        client = run_states[self._run].flow_client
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
