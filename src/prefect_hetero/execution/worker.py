"""The worker plugin that prepares a Dask worker to run Prefect tasks.

Unpickling it imports Prefect and pandas once, on the event loop. Threads that import them side by
side could see half a module.
"""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed import Worker, threadpoolexecutor

import prefect_hetero.execution.remote  # noqa: F401
from prefect_hetero._compat import dask_worker
from prefect_hetero.clusters.gpus import free_cupy_pool
from prefect_hetero.diagnostics.log_forwarding import forwarding_logs
from prefect_hetero.execution import gpu_graphs
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.ownership import annotation_on_worker, following_threads
from prefect_hetero.placement.worker import PoolMember
from prefect_hetero.utils.waiting import async_wait_until

EXECUTOR = "prefect-hetero"

_RELEASE_SECONDS = 60


class HeteroWorkerPlugin(PoolMember):
    """Adds an executor for Prefect tasks, and forwards what each run's work prints and logs."""

    async def setup(self, worker: Worker) -> None:
        confinement.install(gpu_graphs.for_scheduler)
        gpu_graphs.in_worker = True
        if EXECUTOR not in worker.executors:
            worker.executors[EXECUTOR] = TaskThreadPoolExecutor()
            dask_worker.keep_context_from_other_tasks(worker, current_context)
            dask_worker.fail_only_unreadable_inputs(worker, annotation_on_worker)
        # This comes last, as the worker gets our tasks once it has its markers.
        await super().setup(worker)

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        super().transition(key, start, finish, **kwargs)
        task = self.worker.state.tasks.get(key) if finish == "executing" else None
        if annotation := annotation_on_worker(task):
            self.runs[annotation.run].resource(forwarding_logs)
            self.runs[annotation.run].resource(following_threads)

    async def end_run(self, run: str) -> None:
        await super().end_run(run)
        if "cupy" in sys.modules:
            self.worker.loop.add_callback(self._free_gpu_memory, run)

    async def _free_gpu_memory(self, run: str) -> None:
        """A run's data is released only after its end, and CuPy would keep that memory."""

        def is_released() -> bool:
            annotations = map(annotation_on_worker, self.worker.state.tasks.values())
            return all(annotation.run != run for annotation in annotations if annotation)

        await async_wait_until(is_released, _RELEASE_SECONDS, interval=0.2)
        await asyncio.to_thread(free_cupy_pool)


class TaskThreadPoolExecutor(threadpoolexecutor.ThreadPoolExecutor):
    """Runs Prefect tasks outside the worker's own pool of threads.

    The worker still limits how many start. But freeing a slot needs no change to a thread pool,
    so a task's own `secede()`, `rejoin()` or `worker_client()` keeps working. Dask recognizes a
    thread pool by the name of its class.
    """

    def __init__(self) -> None:
        super().__init__(1_000_000, thread_name_prefix="Prefect-Task")

    def submit(self, fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        def run_then_retire() -> Any:
            try:
                return fn(*args, **kwargs)
            finally:
                with suppress(KeyError):
                    threadpoolexecutor.secede(adjust=False)

        return super().submit(run_then_retire)
