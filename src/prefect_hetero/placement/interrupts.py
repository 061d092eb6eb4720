"""Stops code that nobody waits for any more. Dask itself lets a cancelled task run to its end.

An exception is raised in the code's thread, at its next line of Python. A single long call into
C, such as `time.sleep`, has to return first.
"""

import ctypes

from dask.typing import Key
from dask.utils import key_split
from distributed import Reschedule, Worker

from prefect_hetero.placement.annotation import APPLIED

# How long cancelled work has to end by itself.
GRACE_SECONDS = 1.5


def raise_in(thread: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def stop_nested_work(worker: Worker, key: Key) -> None:
    """Interrupt a Dask task, if it is one of a run's and is still running unwanted."""
    task = worker.state.tasks.get(key)
    if task is None or task.state != "cancelled" or APPLIED not in (task.annotations or {}):
        return
    # A shuffle cancels its own tasks when it restarts, and they share its state.
    if "shuffle" in key_split(key) or "p2p" in key_split(key):
        return
    with worker.active_threads_lock:
        for thread, running in worker.active_threads.items():
            if running == key:
                # Should another run come to want the same key meanwhile, this does not fail it.
                raise_in(thread, Reschedule)
