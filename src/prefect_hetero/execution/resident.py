"""Objects that a process loads once for a run, such as a model on its card."""

import gc
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prefect_hetero.clusters.gpus import free_cupy_pool
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import current_context
from prefect_hetero.run_store import shared


@dataclass
class _Slot:
    lock: threading.RLock = field(default_factory=threading.RLock)
    value: list[Any] = field(default_factory=list)


_slots: dict[tuple[str, str], _Slot] = {}


def this_run() -> str:
    """Return the run that this thread works for, or "" if it is no task's or Dask step's."""
    context = current_context()
    annotation = context.annotation if context else confinement.annotation_of_dask_task()
    return annotation.run if annotation else ""


def get(run: str, name: str, load: Callable[[], Any]) -> Any:
    slot = _slots.setdefault((run, name), _Slot())
    with slot.lock:
        if not slot.value:
            slot.value.append(load())
        return slot.value[0]


def drop(run: str, name: str | None = None) -> None:
    """Forget one of a run's objects, or all, and hand their memory back to the card."""
    # What a user's own thread loaded belongs to no known run, and must not outlive every run.
    keys = [key for key in list(_slots) if key[0] in (run, "") and name in (None, key[1])]
    for key in keys:
        _slots.pop(key, None)
    if keys:
        gc.collect()
        if (torch := sys.modules.get("torch")) and hasattr(torch, "cuda"):
            torch.cuda.empty_cache()
        free_cupy_pool()


shared.on_forget.append(drop)
