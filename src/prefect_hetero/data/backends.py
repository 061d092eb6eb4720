"""Converts frames: from pandas to Dask, and between the CPU pool and cuDF on the GPU pool."""

import uuid
from importlib.util import find_spec
from typing import Any, cast

import dask.dataframe as dd
from dask.utils import is_dataframe_like, is_series_like
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.cudf_expressions import ToPandas, is_cudf, new_collection
from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero.clusters.gpus import usable_gpu
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError, PlacementError
from prefect_hetero.execution.cudf_frames import as_cudf
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pinning import pin, unpin
from prefect_hetero.placement.pools import CPU_POOL, GPU_MARKER, GPU_POOL
from prefect_hetero.storage.failures import on_this_worker


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@builtin
def to_gpu(frame: dd.DataFrame) -> dd.DataFrame:
    """Return a lazy cuDF-backed frame on the GPU pool. Without a GPU, it stays pandas."""
    moved: dd.DataFrame = as_dask_frame(frame, "to_gpu", allow_series=True)
    if gpu_pool_has_cudf("to_gpu"):
        moved = as_cudf(moved)
    elif unpin(moved)[1] is not None:
        # Without one more step, the frame would stay pinned to the pool that it came from.
        moved = moved.map_partitions(_identity, meta=meta_of(moved), enforce_metadata=False)
    return moved


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@builtin
def to_cpu(frame: dd.DataFrame) -> dd.DataFrame:
    """Return a pandas-backed frame on the CPU pool. A cuDF frame is computed now."""
    moved: dd.DataFrame = as_dask_frame(frame, "to_cpu", allow_series=True)
    context = current_context()
    if is_cudf(meta_of(moved)):
        moved = new_collection(ToPandas(moved.expr))
        moved = context.client.persist(moved) if context else moved.persist()
    if context is None:
        return moved
    inner, annotation = unpin(moved)
    if annotation and annotation.pool == CPU_POOL:
        return moved
    moved = pin(inner, annotation or context.annotation)
    moved = moved.map_partitions(_identity, meta=meta_of(moved), enforce_metadata=False)
    return pin(moved, context.using(CPU_POOL).annotation)


def as_dask_frame(frame: Any, task_name: str, *, allow_series: bool = False) -> dd.DataFrame:
    """Return a task's argument as a Dask dataframe, wrapping a pandas or cuDF one if need be."""
    if not (is_dataframe_like(frame) or (allow_series and is_series_like(frame))):
        raise HeteroError(
            f"{task_name} needs a dataframe, but was given a {type(frame).__name__}. Pass a Dask "
            "or pandas dataframe, such as the one that `read_data` makes from files."
        )
    if not isinstance(frame, dd.DataFrame | dd.Series):
        frame = dd.from_pandas(frame, npartitions=1, sort=False)
    return cast("dd.DataFrame", frame)


def gpu_pool_has_cudf(what: str) -> bool:
    """Ask a GPU worker whether it can hold cuDF frames. `what` names the caller in messages."""
    context = current_context()
    if context is None or (not context.flow_client and GPU_MARKER in context.annotation.pool):
        return _check_cudf(what, _has_cudf())
    with context.using(GPU_POOL).entered():
        answer = context.client.submit(_has_cudf, key=f"find_gpu-{uuid.uuid4().hex}")
    return _check_cudf(what, answer.result())


def _has_cudf() -> bool:
    if usable_gpu() and not find_spec("dask_cudf"):
        raise HeteroError(
            f"There is a GPU{on_this_worker()}, but no dask-cudf. "
            "Run `pip install 'prefect-hetero[gpu]'` there."
        )
    return usable_gpu() is not None


def _check_cudf(what: str, found: bool) -> bool:
    if not found:
        context = current_context()
        if context and context.require_gpu:
            raise PlacementError(
                f"{what} needs a GPU, as `require_gpu` is set, but the GPU pool has none. Start "
                "its workers on a host with an NVIDIA GPU."
            )
        warn(f"The GPU pool has no GPU, so {what} gives pandas and not cuDF.", once=True)
    return found


def _identity(partition: Any) -> Any:
    return partition
