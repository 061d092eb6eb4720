"""Helpers for your own models on the workers."""

import asyncio
import random
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat
from dask.utils import is_dataframe_like, is_series_like
from distributed import Worker, WorkerPlugin

from prefect_hetero.clusters.gpus import current_gpu, current_gpu_now
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.diagnostics.waits import ask_workers, register_on_workers
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution import resident
from prefect_hetero.execution.session import current_session, flow_context
from prefect_hetero.placement.context import PlacementContext, current_context
from prefect_hetero.placement.pools import CPU_POOL, GPU_POOL

T = TypeVar("T")

# Importing PyTorch from a network disk can take a minute.
_IMPORT_SECONDS = 180


def load_once(name: str, load: Callable[[], T]) -> T:
    """Call `load()` once per worker, run and `name`, and return the cached result.

    All of the worker's threads get the same object, until `offload` or the end of the run.
    """
    if not (isinstance(name, str) and callable(load)):
        raise HeteroError(
            "load_once needs a name and a function that loads, as in "
            f"load_once('encoder', lambda: ...), not a {type(name).__name__} and a "
            f"{type(load).__name__}."
        )
    loaded: T = resident.get(resident.this_run(), name, load)
    return loaded


def offload(name: str | None = None) -> None:
    """Drop one object that `load_once` has cached, or all of them, and free the GPU memory.

    In a flow or a task, or after `connect()`, it applies to every worker. Elsewhere it affects
    only this process.
    """
    resident.drop(run := resident.this_run(), name)
    if current_context() or (not run and current_session()):
        context = _context("offload")
        _on_workers(context, None, resident.drop, context.annotation.run, name)


def in_batches(partition: Any, function: Callable[[Any], Any], size: int = 1024) -> Any:
    """Call a function on `size` rows at a time, and concatenate the results.

    The function must return one result per row. For a pandas or cuDF partition, the result is a
    series or a frame with the partition's index. An empty partition is returned unchanged.
    """
    if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
        raise HeteroError(f"A batch's size must be a whole number of at least 1, not {size!r}.")
    if hasattr(partition, "__dask_graph__"):
        raise HeteroError(
            "in_batches takes one partition. For a whole Dask dataframe, write "
            "`frame.map_partitions(in_batches, function, size=..., meta=...)`."
        )
    is_table = is_dataframe_like(partition) or is_series_like(partition)
    rows, results = partition.iloc if is_table else partition, []
    for start in range(0, len(partition), size):
        result = function(batch := rows[start : start + size])
        if getattr(result, "ndim", 1) == 0 or isinstance(result, str | dict):
            result = None
        if not hasattr(result, "__len__") or len(result) != len(batch):
            gave = f"{len(result):,}" if hasattr(result, "__len__") else "no list, array or table"
            raise HeteroError(
                f"The function must give one result for each row, but for a batch of "
                f"{len(batch):,} it gave {gave}."
            )
        results.append(_as_table(result, batch) if is_table else result)
    return _concatenate(results) if results else partition


def seed_workers(seed: int) -> None:
    """Seed Python, NumPy, CuPy and PyTorch here and on every worker, also those that join later."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise HeteroError(f"A seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    context, plugin = _context("seed_workers"), _SeedPlugin(int(seed))
    _seed(int(seed), may_import=context.flow_client is None)
    # The scheduler removes a plugin whose name contains a run's id when that run ends.
    name = f"prefect-hetero-seed-{context.annotation.run}"
    register_on_workers(context, plugin, name, _IMPORT_SECONDS)


def gpu_memory() -> dict[str, dict[str, Any]]:
    """Return the memory of each worker's GPU, by the worker's name.

    Each entry has the GPU's name under "card", and its "total", "used" and "free" bytes. The
    figures come from the driver, so they include all processes, and count an RMM pool as used.
    """
    context = _context("gpu_memory")
    names = {worker.address: worker.name for worker in context.workers(GPU_POOL)}
    found = _on_workers(context, list(names), current_gpu_now)
    return {
        name: {
            "card": gpu.name,
            "total": gpu.memory,
            "used": gpu.memory - gpu.free,
            "free": gpu.free,
        }
        for address, name in names.items()
        if (gpu := found.get(address))
    }


def pool_size(pool: Literal["cpu", "gpu"]) -> int:
    """Return how many workers serve a pool at this moment."""
    if pool not in ("cpu", "gpu"):
        raise HeteroError(f"The pool must be 'cpu' or 'gpu', not {pool!r}.")
    return len(_context("pool_size").workers(CPU_POOL if pool == "cpu" else GPU_POOL))


def _context(what: str) -> PlacementContext:
    return current_context() or flow_context(what)


def _on_workers(
    context: PlacementContext,
    addresses: list[str] | None,
    function: Callable[..., T],
    *args: Any,
) -> dict[str, T]:
    if addresses is None:
        addresses = [worker.address for worker in context.workers()]
    return ask_workers(
        context, addresses, asyncio.to_thread, function, *args, min_seconds=_IMPORT_SECONDS
    )


class _SeedPlugin(WorkerPlugin):
    def __init__(self, seed: int) -> None:
        self._seed = seed

    async def setup(self, worker: Worker) -> None:
        await asyncio.to_thread(_seed, self._seed, may_import=True)


def _seed(seed: int, may_import: bool) -> None:
    def has(module: str) -> bool:
        return module in sys.modules or (may_import and find_spec(module) is not None)

    # Seed these first, because importing them may draw from Python's and NumPy's generators.
    if has("torch"):
        import_module("torch").manual_seed(seed)
    if has("cupy") and current_gpu():
        import_module("cupy").random.seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _as_table(result: Any, batch: Any) -> Any:
    library = import_module("cudf") if is_on_gpu(batch) else pd
    if is_dataframe_like(result) or is_series_like(result):
        table = result.copy(deep=False)
    else:
        if hasattr(result, "detach"):
            result = result.detach().cpu().numpy()
        if library is pd:
            result = moved(result, on_gpu=False)
        table = (library.DataFrame if getattr(result, "ndim", 1) > 1 else library.Series)(result)
    table.index = batch.index
    return table


def _concatenate(results: Sequence[Any]) -> Any:
    first = results[0]
    if is_dataframe_like(first) or is_series_like(first):
        return concat(list(results))
    if hasattr(first, "detach"):
        return import_module("torch").cat(list(results))
    if hasattr(first, "ndim"):
        return np.concatenate(results)
    return [each for result in results for each in result]
