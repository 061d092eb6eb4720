"""Objects that a process loads once for a run, such as a model on its GPU."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from prefect_hetero.clusters.gpus import free_cupy_pool
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.ownership import owner_of_thread
from prefect_hetero.placement.run_state import UNKNOWN_RUN, run_states


@dataclass
class _Slot:
    lock: threading.RLock = field(default_factory=threading.RLock)
    value: list[Any] = field(default_factory=list)


def this_run() -> str:
    """Return the run that this thread works for, if it works for a Prefect task or a Dask task."""
    owner = current_context() or owner_of_thread()
    return owner.annotation.run if owner else UNKNOWN_RUN


def get(run: str, name: str, load: Callable[[], Any]) -> Any:
    """Return a run's object of this name, which is loaded on first use."""
    slot = run_states[run].resource(_slots).setdefault(name, _Slot())
    with slot.lock:
        if not slot.value:
            slot.value.append(load())
        return slot.value[0]


def drop(run: str, name: str | None = None) -> None:
    """Forget one of a run's objects, or all, and free their GPU memory."""
    for owner in {run, UNKNOWN_RUN}:
        _drop(run_states[owner].resource(_slots), name)


@contextmanager
def _slots() -> Iterator[dict[str, _Slot]]:
    slots: dict[str, _Slot] = {}
    yield slots
    _drop(slots, None)


def _drop(slots: dict[str, _Slot], name: str | None) -> None:
    names = [each for each in list(slots) if name in (None, each)]
    for each in names:
        slots.pop(each, None)
    if names:
        gc.collect()
        if (torch := sys.modules.get("torch")) and hasattr(torch, "cuda"):
            torch.cuda.empty_cache()
        free_cupy_pool()
