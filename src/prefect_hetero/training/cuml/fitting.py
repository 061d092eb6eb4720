"""What cuML's estimators have in common: their workers, their input arrays and supervision."""

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

import dask.array as da
import dask.dataframe as dd
import numpy as np
from distributed import Future
from numpy.typing import NDArray

from prefect_hetero._compat.provenance import bookkeeping_columns
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import arrays_for, moved
from prefect_hetero.dataset import capacity
from prefect_hetero.dataset.dataset import Dataset, count_rows
from prefect_hetero.dataset.partitions import Partition, join_features
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.diagnostics.waits import ask_workers
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cache import clear_cache
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.worker_group import WorkerGroup, lease_workers

T = TypeVar("T")

_POLL_SECONDS = 0.2
_GPU_LIBRARIES = {"cuml": "cuML", "raft_dask": "raft-dask"}
_CPU_LIBRARIES = {"sklearn": "scikit-learn", "treelite": "Treelite"}


@dataclass(frozen=True)
class Chunk:
    """One worker's chunk of a distributed array."""

    future: Future[Any]
    worker: str
    shape: tuple[int, ...]
    dtype: str = "float32"


@contextmanager
def leased_group(
    context: PlacementContext, purpose: str, max_workers: int | None
) -> Iterator[WorkerGroup]:
    """Lease up to `max_workers` workers, and check that they have the libraries."""
    with lease_workers(context, max_workers) as workers:
        ask_workers(context, [worker.address for worker in workers], clear_cache)
        group = WorkerGroup.discover(context, purpose, workers, measure=True)
        group.check_one_gpu_each()
        supervise(group, lambda: _check_libraries(group))
        if not group.has_gpus:
            warn(
                f"These workers have no GPU, so {purpose} falls back from cuML to scikit-learn. "
                "It is far slower, and each worker holds all the rows.",
                once=True,
            )
        yield group


def supervise(group: WorkerGroup, work: Callable[[], T]) -> T:
    """Run blocking work, but raise if a worker is lost meanwhile: cuML would wait for ever."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            with group.context.client.as_current():
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    def check() -> None:
        group.context.check_cancelled()
        if lost := group.lost_worker():
            raise HeteroError(
                f"The worker {lost} was lost during {group.purpose}, which cannot go on without "
                "it. If its log mentions memory, raise its limit or add GPU workers. With "
                "`retries`, the task starts again on the remaining workers."
            )

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    while not futures.wait([outcome], _POLL_SECONDS).done:
        check()
    if error := outcome.exception():
        check()
        if capacity.is_out_of_memory(error):
            raise HeteroError(
                f"Out of memory in {group.purpose}: {error}. Add GPU workers, or use fewer rows "
                "or features."
            ) from None
    return outcome.result()


def feature_chunks(
    dataset: Dataset, group: WorkerGroup, join: Callable[..., Any], *args: Any
) -> list[Chunk]:
    """Run `join(partitions, on_gpu, *args)` on each worker that has rows, if all have room."""
    assigned = {at: refs for at, refs in dataset.assign(group.addresses).items() if refs}
    width = len(dataset.metadata.features)
    for address, refs in assigned.items():
        gpu = group.gpus.get(address)
        # With scikit-learn, each worker holds all the rows.
        nbytes = 4 * width * count_rows(refs if gpu else dataset.partitions)
        total = gpu.memory if gpu else None
        capacity.check_in_memory_fit(nbytes, group.memory[address], total, group.purpose)
    return [
        Chunk(
            group.submit(address, join, [ref.future for ref in refs], group.has_gpus, *args),
            address,
            (count_rows(refs), width),
        )
        for address, refs in assigned.items()
    ]


def centred_chunks(
    dataset: Dataset, group: WorkerGroup, origin: NDArray[np.float32], min_rows: int = 1
) -> list[Chunk]:
    """Return the rows in their own order, with `origin` subtracted, `min_rows` or more a worker.

    Both libraries square float32 coordinates, which loses the distances between points that
    are far from zero, such as places in one city.
    """
    split = dataset.split_in_order(group.addresses, group.context, min_rows)
    return feature_chunks(split, group, _centred_features, origin)


def as_dask_array(chunks: Sequence[Chunk], group: WorkerGroup) -> da.Array:
    meta = arrays_for(group.has_gpus).empty((0,) * len(chunks[0].shape), chunks[0].dtype)
    arrays = [da.from_delayed(chunk.future, chunk.shape, meta=meta) for chunk in chunks]
    array: da.Array = da.concatenate(arrays)
    return array


def choose_features(
    frame: dd.DataFrame,
    features: Iterable[Hashable] | None,
    exclude: Iterable[Hashable],
    others: Iterable[Hashable] = (),
) -> list[Hashable]:
    """Resolve the columns to measure distances in. By default, all that have no other use."""
    dtypes, used = dtypes_of(frame), {*others, *bookkeeping_columns(frame)}
    unused = [name for name in dtypes if name not in used]
    named = unused if features is None else find(features, dtypes, "feature")
    excluded = find(exclude, dtypes, "excluded")
    if not (chosen := [name for name in dict.fromkeys(named) if name not in excluded]):
        raise HeteroError(f"No column is left to be a feature. The data has {listed(dtypes)}.")
    rule = "feature that distances are measured in must be a number"
    check_numeric(dtypes, chosen, rule, "Make numbers of it, or leave it out with `exclude`.")
    return chosen


def _centred_features(partitions: list[Partition], on_gpu: bool, origin: Any) -> Any:
    rows = join_features(partitions, on_gpu)
    rows -= moved(origin, on_gpu)
    return rows


def _check_libraries(group: WorkerGroup) -> None:
    client, needed = group.context.client, _GPU_LIBRARIES if group.has_gpus else _CPU_LIBRARIES
    answers = ask_workers(group.context, group.addresses, _missing, needed)
    missing = {f"the worker {group.workers[at].name}": names for at, names in answers.items()}
    if group.has_gpus:
        # cuML has the scheduler unpickle its functions, and make the id of its communicator.
        missing["the scheduler"] = client.run_on_scheduler(_missing, needed)
        missing["the machine that runs this task"] = _missing(needed)
    for where, names in missing.items():
        if names:
            raise HeteroError(
                f"{group.purpose} needs {' and '.join(names)} on {where}. Run `pip install "
                f"'prefect-hetero[{'cuml' if group.has_gpus else 'sklearn'}]'` there."
            )


def _missing(libraries: dict[str, str]) -> list[str]:
    return [name for module, name in libraries.items() if not find_spec(module)]
