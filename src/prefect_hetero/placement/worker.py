"""Our plugin on each worker: it marks the worker's pool and notices cancelled tasks."""

import asyncio
import hashlib
import os
import socket
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from dask.typing import Key
from distributed import Worker, WorkerPlugin

from prefect_hetero._compat.dask_cluster import drop_idle_connections, fail_dependents
from prefect_hetero.execution import gpu_graphs, resident
from prefect_hetero.placement import confinement
from prefect_hetero.placement.annotation import APPLIED
from prefect_hetero.placement.calls import call_async
from prefect_hetero.placement.interrupts import GRACE_SECONDS, stop_nested_work
from prefect_hetero.placement.pools import CPU_MARKER, GPU, GPU_MARKER, SITE_PREFIX
from prefect_hetero.placement.scheduler import RUN_ENDED, PlacementPlugin
from prefect_hetero.run_store.shared import forget_shared

EXECUTOR = "prefect-hetero"
_STOP_SECONDS = 3
_RELEASE_SECONDS = 60

# What to do in this process, off the event loop, when a run ends or a task is cancelled.
on_run_end: dict[str, Callable[[], None]] = {}
on_cancel: dict[Key, Callable[[], None]] = {}


def dask_cuda_setup(worker: Worker) -> Any | None:
    """Return the RMM plugin that dask-cuda gives each of its workers, and no other has."""
    return next((p for name, p in worker.plugins.items() if name.startswith("RMMSetup")), None)


class PoolMember(WorkerPlugin):
    """Stays on the cluster after a run, for the next one and for workers that join late."""

    name = "prefect-hetero"
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        # Here, and once: threads that import Prefect or pandas side by side can see half a module.
        import_module("prefect_hetero.execution.remote")
        confinement.install()
        gpu_graphs.in_worker = True
        import_module("prefect_hetero.diagnostics.log_forwarding").install()
        self._worker = worker
        worker.executors.setdefault(EXECUTOR, confinement.TaskThreadPoolExecutor())
        worker.handlers[RUN_ENDED] = self._end_run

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
            drop_idle_connections(self._worker)
            self._worker.loop.add_callback(fail_dependents, self._worker, key, _run_of)
        # `finish` is the state that was asked for, which a running task cannot take yet.
        task = self._worker.state.tasks.get(key) if finish == "released" else None
        if task is None or task.state != "cancelled":
            return
        if stop := on_cancel.get(key):
            stop()
        else:
            self._worker.loop.call_later(GRACE_SECONDS, stop_nested_work, self._worker, key)

    async def _end_run(self, run: str) -> None:
        await _end_run(run)
        if "cupy" in sys.modules:
            self._worker.loop.add_callback(_free_gpu_memory, self._worker, run)


def _run_of(task: Any) -> str:
    """Return the run that a Dask task belongs to, or "" if it is none of ours."""
    return str((task.annotations or {}).get(APPLIED, {}).get("run", ""))


async def _end_run(run: str) -> None:
    """Let the run's last tasks stop and report, as its cluster may be about to close."""
    deadline = time.monotonic() + _STOP_SECONDS
    left = [
        key for key, context in confinement.running.copy().items() if context.annotation.run == run
    ]
    for key in left:
        if stop := on_cancel.get(key):
            stop()
    while not confinement.running.keys().isdisjoint(left) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    forget_shared(run)
    if finish := on_run_end.pop(run, None):
        await asyncio.to_thread(finish)


async def _free_gpu_memory(worker: Worker, run: str) -> None:
    """A run's data is released only after its end, and CuPy would keep that memory."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while run in map(_run_of, worker.state.tasks.values()) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    await asyncio.to_thread(resident.free_cupy_pool)
