"""The worker plugin that marks a worker's pool, and stops cancelled work.

Dask lets a cancelled task run to its end. We raise an exception in its thread, at its next line of
Python. A single long call into C, such as `time.sleep`, has to return first.
"""

import asyncio
import ctypes
import hashlib
import os
import socket
from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed import Reschedule, Worker, WorkerPlugin

from prefect_hetero._compat.dask_cluster import drop_idle_connections, fail_dependents
from prefect_hetero.placement.calls import call_async
from prefect_hetero.placement.ownership import annotation_on_worker
from prefect_hetero.placement.pools import CPU_MARKER, GPU, GPU_MARKER, SITE_PREFIX
from prefect_hetero.placement.run_state import run_states
from prefect_hetero.placement.scheduler import RUN_ENDED, PlacementPlugin
from prefect_hetero.utils.waiting import async_wait_until

# How long cancelled work has to end by itself.
GRACE_SECONDS = 1.5

_STOP_SECONDS = 3


def dask_cuda_setup(worker: Worker) -> Any | None:
    """Return the RMM plugin that dask-cuda gives each of its workers, and no other has."""
    return next((p for name, p in worker.plugins.items() if name.startswith("RMMSetup")), None)


def raise_in(thread: int, kind: type[BaseException]) -> None:
    """Raise an exception in another thread."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


class PoolMember(WorkerPlugin):
    """Stays on the cluster after a run, for the next one and for workers that join late.

    Attributes:
        runs: What each run holds in the worker's process.
    """

    name = "prefect-hetero"
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        self.worker, self.runs = worker, run_states
        worker.handlers[RUN_ENDED] = self.end_run
        place = f"{socket.gethostname()} {worker.ip} {os.getcwd()}"
        markers = {SITE_PREFIX + hashlib.sha256(os.fsencode(place)).hexdigest()[:12]: 1.0}
        if gpus := worker.state.total_resources.get(GPU) or bool(dask_cuda_setup(worker)):
            markers |= {GPU: float(gpus), GPU_MARKER: 1}
        else:
            markers[CPU_MARKER] = 1
        await worker.set_resources(**markers)
        # The scheduler does not look at waiting work again when resources change.
        await call_async(worker.scheduler, PlacementPlugin.worker_ready, worker.contact_address)

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        if finish == "error" and start == "flight":
            drop_idle_connections(self.worker)
            self.worker.loop.add_callback(fail_dependents, self.worker, key, annotation_on_worker)
        # `finish` is the state that was asked for, which a running task cannot take yet.
        task = self.worker.state.tasks.get(key) if finish == "released" else None
        if not (task and task.state == "cancelled" and (annotation := annotation_on_worker(task))):
            return
        if running := self.runs[annotation.run].tasks.get(str(key)):
            running.cancel()
        else:
            self.worker.loop.call_later(GRACE_SECONDS, self._interrupt, key)

    async def end_run(self, run: str) -> None:
        """Let the run's last tasks stop and report, as its cluster may be about to close."""
        tasks = self.runs[run].tasks
        for task in tasks.copy().values():
            task.cancel()
        await async_wait_until(lambda: not tasks, _STOP_SECONDS, interval=0.02)
        await asyncio.to_thread(self.runs.close, run)

    def _interrupt(self, key: Key) -> None:
        """Stop a Dask task that is still running although it was cancelled."""
        task = self.worker.state.tasks.get(key)
        # A shuffle cancels its own tasks when it restarts, and they share its state.
        is_shuffle = "shuffle" in key_split(key) or "p2p" in key_split(key)
        if task is None or task.state != "cancelled" or is_shuffle:
            return
        with self.worker.active_threads_lock:
            for thread, running in self.worker.active_threads.items():
                if running == key:
                    # If another run wants the same key in the meantime, this does not fail it.
                    raise_in(thread, Reschedule)
