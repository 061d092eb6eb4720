"""The trials of a scaling sweep: generating data, choosing workers, and timing each phase."""

import os
import platform
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.clusters.adaptive.requests import limits_of, set_size
from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.data.reading import read_data
from prefect_hetero.data.writing import write_data
from prefect_hetero.dataset.partitions import even_sizes
from prefect_hetero.diagnostics.waits import ask_workers
from prefect_hetero.errors import HeteroError, PlacementError
from prefect_hetero.inference.prediction import predict
from prefect_hetero.models.model import internals_of
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import PlacementContext, require_context
from prefect_hetero.placement.pinning import pin
from prefect_hetero.placement.pools import CPU_POOL, GPU_POOL, Resources
from prefect_hetero.placement.subsets import subset
from prefect_hetero.training.cuml.forest import train_forest
from prefect_hetero.training.worker_group import wait_for_pool
from prefect_hetero.training.xgboost.matrix import make_dmatrix
from prefect_hetero.training.xgboost.train import train_xgboost

LABEL = "label"
_FILE_VALUES = 2**22


@task(tags=["cpu"], cache_policy=NO_CACHE, persist_result=False)
@builtin
def generate_rows(path: str, rows: int, features: int, seed: int, **options: Any) -> None:
    """Write a folder of normally distributed features, and a 0/1 label that depends on them."""
    sizes = even_sizes(rows, min(-(-rows * features // _FILE_VALUES), rows))
    files = [(size, features, seed, number) for number, size in enumerate(sizes)]
    frame = dd.from_map(_file, files, meta=_file((0, features, seed, 0)))
    write_data.fn(frame, path, overwrite=True, **options)


def _file(plan: tuple[int, int, int, int]) -> pd.DataFrame:
    rows, features, *seed = plan
    random = np.random.default_rng(seed)
    x = random.standard_normal((features, rows), dtype="float32")
    score = np.sin(2 * x[0]) + x[-1] * x[features // 2] + 0.5 * random.standard_normal(rows)
    columns = {f"x{index}": values for index, values in enumerate(x)}
    return pd.DataFrame({**columns, LABEL: (score > 0).astype("int8")})


def max_gpu_workers(context: PlacementContext) -> int:
    """Return how many GPU workers the cluster has, or can have."""
    if (limits := limits_of(context, "gpu")) and limits.maximum:
        return max(limits.maximum * limits.workers, len(context.workers(GPU_POOL)))
    return len(wait_for_pool(context.using(GPU_POOL), "The sweep"))


def select_workers(context: PlacementContext, count: int) -> tuple[Resources, dict[str, Any]]:
    """Scale the GPU pool to `count` workers, or choose that many if it cannot scale.

    Returns the resources that select those workers, and the `Sample` fields that describe them.
    """
    limits = limits_of(context, "gpu")
    if limits and limits.maximum:
        set_size(context, "gpu", min(-(-count // limits.workers), limits.maximum))
    workers = wait_for_pool(context.using(GPU_POOL), "The sweep", count, "workers")
    addresses = [worker.address for worker in workers[:count]]
    kinds = set(ask_workers(context, addresses, _hardware).values())
    description = {
        "hardware": " and ".join(sorted(kinds)),
        "pool": "whole" if len(workers) == count else "subset",
        "gpu_workers": count,
    }
    return {**GPU_POOL, **subset(context, addresses)}, description


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@builtin
def time_trial(
    paths: Sequence[str],
    reading: Mapping[str, Any],
    label: str,
    estimator: str,
    trees: int,
    max_depth: int,
    pool: Resources,
    workers: int,
) -> dict[str, Any]:
    """Time each phase. All run in one task, so that Prefect's overhead is not measured."""
    context = require_context("A sweep")
    readers = context.using(CPU_POOL)
    with context.using(pool).entered():
        started = time.perf_counter()
        with readers.entered():
            frame = read_data.fn(paths, **reading)
        matrix = make_dmatrix.fn(pin(frame, readers.annotation), label=label)
        loaded = time.perf_counter()

        params = {"max_depth": max_depth}
        if estimator == "forest":
            model = train_forest.fn(matrix, params=params | {"n_estimators": trees})
        else:
            model = train_xgboost.fn(matrix, params=params, rounds=trees)
        fitted = time.perf_counter()

        del matrix
        with readers.entered():
            persisted = frame.persist()
            _count_rows(persisted)
        ready = time.perf_counter()
        rows = _count_rows(predict.fn(model, pin(persisted, readers.annotation)))
        predicted = time.perf_counter()
    if len(context.workers(pool)) < workers:
        raise PlacementError("A GPU worker was lost during a trial, so its times are invalid.")
    metadata = internals_of(model).metadata
    if rows != metadata.rows:
        raise HeteroError("The data changed during a trial, so its times are invalid.")
    return {
        "device": metadata.device,
        "cpu_workers": len(context.workers(CPU_POOL)),
        "rows": rows,
        "features": len(model.features),
        "load_seconds": round(loaded - started, 4),
        "fit_seconds": round(fitted - loaded, 4),
        "predict_seconds": round(predicted - ready, 4),
    }


def _count_rows(frame: dd.DataFrame) -> int:
    """Count rows by computing every partition. With `len`, Dask would optimize that away."""
    return int(frame.map_partitions(_rows_of, meta=(None, "int64")).sum().compute())


def _rows_of(partition: Any) -> int:
    return len(partition)


def _hardware() -> str:
    if found := current_gpu():
        return found.name
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        name = next(iter(models), name)
    return f"no GPU, {name} with {os.cpu_count()} cores"
