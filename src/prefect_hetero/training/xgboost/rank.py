"""One worker's part in a training."""

import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from dask.system import CPU_COUNT
from distributed import get_worker, secede
from xgboost import collective
from xgboost.core import XGBoostError

from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.clusters.rmm_setup import default_pool_keeping_memory
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.dataset import disk, partitions
from prefect_hetero.dataset.capacity import Tier, is_out_of_memory
from prefect_hetero.dataset.memory import release_unused, xgboost_uses_rmm
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.confinement import this_task_is_cancelled
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.xgboost.callback import Watcher
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import Course
from prefect_hetero.training.xgboost.hooks import Hooks

# XGBoost holds two batches at once. But for each that it has seen, it keeps some memory too.
CPU_BATCH_BYTES, GPU_BATCH_BYTES = 2**26, 2**28
_NETWORK_WORDS = ("collective", "socket", "allreduce", "broken pipe", "connection", "nccl")

_training_threads: set[int] = set()


@dataclass(frozen=True)
class Rank:
    """What one worker is told about an attempt.

    Attributes:
        count: How many ranks there are.
        on_host: How many of them are on this one's host.
        communicator: The arguments of XGBoost's communicator, or None if the worker is alone.
        batch_bytes: The most that is read from disk, or copied to the GPU, at once.
        page_bytes: How far a GPU's external memory may join batches.
        note: Where on the scheduler a rank leaves its error, and next to that its arrival.
    """

    number: int
    count: int
    on_host: int
    communicator: dict[str, Any] | None
    tier: Tier
    batch_bytes: int
    page_bytes: int
    note: str


def is_binned(params: dict[str, Any]) -> bool:
    """Say whether these parameters can train on a quantile matrix."""
    methods = ("approx", "exact")
    return params.get("booster") != "gblinear" and params.get("tree_method") not in methods


def is_training() -> bool:
    """Say whether a rank is running in this process. A cancelled one may be, in a call into C."""
    return bool(_training_threads)


def is_peers_fault(error: BaseException) -> bool:
    """Say whether an error only reports that another rank is gone or silent."""
    message = str(error).partition("Stack trace:")[0].lower()
    is_network = isinstance(error, XGBoostError) and any(w in message for w in _NETWORK_WORDS)
    return is_network and not is_out_of_memory(error)


def train_rank(course: Course, rank: Rank, shares: list[list[Part]]) -> bytes | None:
    """Train on this worker's share of each matrix. The first rank returns the last checkpoint."""
    # This thread may wait for its peers for long, and must not keep other work from the worker.
    secede()
    on_gpu, threads = course.params["device"] == "cuda", get_worker().state.nthreads
    if current_gpu() and not on_gpu:
        # A worker that is meant for a GPU has one thread.
        threads = max(CPU_COUNT // rank.on_host, threads)
    params = {"nthread": course.params.get("n_jobs") or threads, **course.params}
    hooks: Hooks = pickle.loads(course.hooks)
    start = Checkpoint.from_bytes(course.start) if course.start else None
    with ExitStack() as stack:
        stack.callback(_training_threads.discard, threading.get_ident())
        _training_threads.add(threading.get_ident())
        if on_gpu and rank.tier is not Tier.GPU:
            _evict(shares)
        config, pages = {"nthread": params["nthread"]}, None
        if rank.tier is Tier.EXTERNAL:
            folder = tempfile.TemporaryDirectory(dir=get_worker().local_directory)
            pages = os.path.join(stack.enter_context(folder), "page")
            if on_gpu:
                # Without a pool, each page that is fetched waits for an allocation of its own.
                config["use_rmm" if xgboost_uses_rmm() else "use_cuda_async_pool"] = True
                stack.enter_context(default_pool_keeping_memory())
        if rank.communicator:
            if on_gpu:
                _await_peers(course, rank)
            task = f"{rank.number:06d}"
            stack.enter_context(
                collective.CommunicatorContext(**rank.communicator, dmlc_task_id=task)
            )
            stack.enter_context(_reporting_failure(course, rank))
        stack.enter_context(xgboost.config_context(**config))
        matrices = [train := _matrix(shares[0], course, rank, params, is_binned(params), pages)]
        for share in shares[1:]:
            # A worker with no rows of a validation set must still help to compute its metric.
            share = share or [_no_rows(shares[0][0])]
            binned = course.bins_validation
            matrices.append(_matrix(share, course, rank, params, binned, pages, train))
        if on_gpu:
            release_unused(get_worker())
        sets = {name: matrices[index] for name, index in course.sets.items()}
        watcher = Watcher(course, hooks, sets, start)
        booster = xgboost.train(
            params,
            train,
            course.rounds - (start.rounds if start else 0),
            # XGBoost cannot take every name, such as one with a hyphen.
            evals=[(matrix, f"set{index}") for index, matrix in enumerate(sets.values())],
            obj=hooks.objective,
            xgb_model=start.booster if start else None,
            callbacks=[watcher],
            verbose_eval=False,
        )
        # XGBoost warns if its pages are gone before its matrices are.
        del train, matrices
        sets.clear()
    return None if rank.number else watcher.checkpoint(booster).to_bytes()


def _await_peers(course: Course, rank: Rank) -> None:
    """Other work may delay a rank's start, and the communicator's timeout runs from the first."""
    context, task = PlacementContext(course.annotation, folder=""), course.annotation.task
    context.ask(RunStore.put_note, task, f"{rank.note}-{rank.number}", b"here")
    for peer in range(rank.count):
        while not context.ask(RunStore.get_note, task, f"{rank.note}-{peer}"):
            if this_task_is_cancelled():
                raise HeteroError("The attempt was given up before all its ranks had started.")
            time.sleep(0.02)


def _evict(shares: list[list[Part]]) -> None:
    """Move rows off the GPU. That is done in place, as Dask holds on to each part."""
    for share in shares:
        for part in share:
            part.update(partitions.on_host(part))
    release_unused(get_worker())


@contextmanager
def _reporting_failure(course: Course, rank: Rank) -> Iterator[None]:
    """Leaving NCCL's communicator can wait for peers, which wait for this rank in their turn."""
    try:
        yield
    except Exception as error:
        if not is_peers_fault(error):
            note = pickle.dumps((rank.number, f"{type(error).__name__}: {error}"))
            with suppress(HeteroError):
                context = PlacementContext(course.annotation, folder="")
                context.ask(RunStore.put_note, course.annotation.task, rank.note, note)
        raise


class _Batches(xgboost.DataIter):
    """Feeds XGBoost a batch at a time. With `pages`, it keeps the binned rows off the GPU."""

    def __init__(
        self,
        share: list[Part],
        named: dict[str, Any],
        on_gpu: bool,
        pages: str | None,
        batch_bytes: int = CPU_BATCH_BYTES,
        page_bytes: int | None = None,
    ) -> None:
        self._named, self._on_card, self._next = named, on_gpu, 0
        self._batches: list[tuple[Part, slice]] = []
        for part in share:
            is_copied = disk.is_stored(part) or is_on_gpu(part["data"]) != on_gpu
            rows, features = part["data"].shape
            most = batch_bytes // (4 * features) if is_copied else rows
            self._batches += [(part, each) for each in partitions.batch_bounds(part, max(most, 1))]
        super().__init__(cache_prefix=pages, on_host=on_gpu, min_cache_page_bytes=page_bytes)

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next:
            disk.put_down(self._batches[self._next - 1][0])
        if self._next == len(self._batches):
            return False
        part, rows = self._batches[self._next]
        arrays = partitions.for_xgboost({k: a[rows] for k, a in part.items() if k != "facts"})
        input_data(**{name: moved(a, self._on_card) for name, a in arrays.items()}, **self._named)
        self._next += 1
        return True


def _matrix(
    share: list[Part],
    course: Course,
    rank: Rank,
    params: dict[str, Any],
    binned: bool,
    pages: str | None,
    ref: Any = None,
) -> xgboost.DMatrix:
    on_gpu = params["device"] == "cuda"
    if not binned or (len(share) > 1 and "query" in share[0]):
        share = [partitions.join([disk.loaded(part) for part in share], rank.tier is Tier.GPU)]
    named = {"feature_names": course.feature_names, "feature_types": course.feature_types}
    options = {"nthread": params["nthread"], "enable_categorical": True}
    if not binned:
        return xgboost.DMatrix(**partitions.for_xgboost(share[0]), **named, **options)
    if pages and on_gpu:
        # XGBoost would keep pages in up to half of the GPU's memory, free or not.
        options["cache_host_ratio"] = 1.0
    kind = xgboost.ExtMemQuantileDMatrix if pages else xgboost.QuantileDMatrix
    page_bytes = rank.page_bytes if pages and on_gpu else None
    batches = _Batches(share, named, on_gpu, pages, rank.batch_bytes, page_bytes)
    return kind(batches, ref=ref, max_bin=int(params.get("max_bin", 256)), **options)


def _no_rows(like: Part) -> Part:
    rows = np.empty((0, like["data"].shape[1]), "float32")
    return {"data": rows, "label": np.empty(0, "float32"), "facts": partitions.Facts()}
