"""What one worker, a rank in XGBoost's words, runs in a training."""

import functools
import itertools
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from dask.system import CPU_COUNT
from distributed import get_worker, secede
from xgboost import collective

from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.clusters.rmm_setup import default_pool_keeping_memory
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.dataset import disk
from prefect_hetero.dataset.capacity import Tier
from prefect_hetero.dataset.partitions import (
    FLOAT_ARRAYS,
    Partition,
    Statistics,
    batch_bounds,
    join,
    query_weights,
    to_host,
)
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.confinement import this_task_is_cancelled
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.worker_group import release_cached_memory, xgboost_uses_rmm
from prefect_hetero.training.xgboost.bins import BinEdges
from prefect_hetero.training.xgboost.callback import RoundCallback
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import Hooks, TrainConfig
from prefect_hetero.training.xgboost.failures import is_peer_failure
from prefect_hetero.training.xgboost.parameters import is_binned, max_bin_of
from prefect_hetero.utils.waiting import wait_until

# XGBoost holds two batches at once. But for each that it has seen, it keeps some memory too.
CPU_BATCH_BYTES, GPU_BATCH_BYTES = 2**26, 2**28

_training_threads: set[int] = set()


@dataclass(frozen=True)
class RankConfig:
    """One worker's settings for an attempt at training.

    Attributes:
        count: How many ranks there are.
        on_host: How many of them are on this one's host.
        communicator: The arguments of XGBoost's communicator, or None if the worker is alone.
        batch_bytes: The most that is read from disk, or copied to the GPU, at once.
        page_bytes: The size up to which a GPU's external memory joins batches into pages.
        error_key: The key in the run store for a rank's error. With its number, for its start.
    """

    number: int
    count: int
    on_host: int
    communicator: dict[str, Any] | None
    tier: Tier
    batch_bytes: int
    page_bytes: int
    error_key: str


def is_training() -> bool:
    """Return whether a rank runs in this process. A cancelled one may be, in a call into C."""
    return bool(_training_threads)


def thread_count(params: dict[str, Any], on_host: int) -> Any:
    """Return XGBoost's `nthread` for this worker, which is one of `on_host` ranks on its host."""
    threads = get_worker().state.nthreads
    if current_gpu() and params["device"] != "cuda":
        # A worker that is meant for a GPU has one thread.
        threads = max(CPU_COUNT // on_host, threads)
    return params.get("nthread", params.get("n_jobs") or threads)


def train_xgboost_rank(
    config: TrainConfig, rank: RankConfig, inputs: list[list[Partition]]
) -> bytes | None:
    """Train on this worker's partitions of each set. Rank 0 returns the last checkpoint."""
    # This thread may wait for its peers for long, and must not keep other work from the worker.
    secede()
    on_gpu = config.params["device"] == "cuda"
    params = config.params | {"nthread": thread_count(config.params, rank.on_host)}
    hooks: Hooks = pickle.loads(config.hooks)
    start = Checkpoint.from_bytes(config.start) if config.start else None
    with ExitStack() as stack:
        stack.callback(_training_threads.discard, threading.get_ident())
        _training_threads.add(threading.get_ident())
        if on_gpu and rank.tier is not Tier.GPU:
            _evict(inputs)
        global_config, cache_prefix = {"nthread": params["nthread"]}, None
        if rank.tier is Tier.EXTERNAL:
            folder = tempfile.TemporaryDirectory(dir=get_worker().local_directory)
            cache_prefix = os.path.join(stack.enter_context(folder), "page")
            if on_gpu:
                # Without a pool, each page that is fetched waits for an allocation of its own.
                global_config["use_rmm" if xgboost_uses_rmm() else "use_cuda_async_pool"] = True
                stack.enter_context(default_pool_keeping_memory())
        edges, binned = config.bin_edges, is_binned(params)
        # Inside the communicator, this would be merged with the other ranks' copies.
        reference = edges.reference(max_bin_of(params), config.feature_types) if edges else None
        if rank.communicator:
            _await_peers(config, rank)
            task = f"{rank.number:06d}"
            stack.enter_context(
                collective.CommunicatorContext(**rank.communicator, dmlc_task_id=task)
            )
            stack.enter_context(_reporting_failure(config, rank))
        stack.enter_context(xgboost.config_context(**global_config))
        train = _matrix(inputs[0], config, rank, params, binned, cache_prefix, reference)
        if binned and not edges and rank.number == 0:
            edges = BinEdges.of(train)
            context = PlacementContext(config.annotation, folder="")
            context.ask(RunStore.keep_first, config.bins_key, edges.to_text().encode())
        matrices = [train]
        for partitions in inputs[1:]:
            # A worker with no rows of a validation set must still help to compute its metric.
            partitions = partitions or [_empty_partition(inputs[0][0])]
            binned = config.bin_validation_sets
            matrices.append(_matrix(partitions, config, rank, params, binned, cache_prefix, train))
        if on_gpu:
            release_cached_memory(get_worker())
        sets = {name: matrices[index] for name, index in config.sets.items()}
        callback = RoundCallback(config, hooks, sets, start, edges)
        booster = xgboost.train(
            params,
            train,
            config.rounds - (start.rounds if start else 0),
            # XGBoost cannot take every name, such as one with a hyphen.
            evals=[(matrix, f"set{index}") for index, matrix in enumerate(sets.values())],
            obj=hooks.objective,
            xgb_model=start.booster if start else None,
            callbacks=[callback],
            verbose_eval=False,
        )
        # XGBoost warns if its pages are gone before its matrices are.
        del train, matrices
        sets.clear()
    return None if rank.number else callback.checkpoint(booster).to_bytes()


def _await_peers(config: TrainConfig, rank: RankConfig) -> None:
    """Wait here for a rank that starts late, as a wait in XGBoost times out and is hard to end."""
    context, task = PlacementContext(config.annotation, folder=""), config.annotation.task
    context.ask(RunStore.put_note, task, f"{rank.error_key}-{rank.number}", b"here")

    def has_started(peer: int) -> bool:
        started = context.ask(RunStore.get_note, task, f"{rank.error_key}-{peer}")
        if not started and this_task_is_cancelled():
            raise HeteroError("The attempt was given up before all its ranks had started.")
        return bool(started)

    for peer in range(rank.count):
        wait_until(functools.partial(has_started, peer), interval=0.02)


def _evict(inputs: list[list[Partition]]) -> None:
    """Move rows off the GPU. That is done in place, as Dask keeps a reference to each partition."""
    for partition in itertools.chain.from_iterable(inputs):
        partition.update(to_host(partition))
    release_cached_memory(get_worker())


@contextmanager
def _reporting_failure(config: TrainConfig, rank: RankConfig) -> Iterator[None]:
    """Report an error at once: leaving NCCL's communicator can block on peers that wait for us."""
    try:
        yield
    except Exception as error:
        if not is_peer_failure(error):
            report = pickle.dumps((rank.number, f"{type(error).__name__}: {error}"))
            with suppress(HeteroError):
                context = PlacementContext(config.annotation, folder="")
                context.ask(RunStore.put_note, config.annotation.task, rank.error_key, report)
        raise


class _Batches(xgboost.DataIter):
    """Gives XGBoost a batch at a time. With `pages`, it keeps the binned rows off the GPU."""

    def __init__(
        self,
        partitions: list[Partition],
        feature_info: dict[str, Any],
        on_gpu: bool,
        cache_prefix: str | None,
        batch_bytes: int = CPU_BATCH_BYTES,
        page_bytes: int | None = None,
    ) -> None:
        self._feature_info, self._on_gpu, self._next = feature_info, on_gpu, 0
        self._batches: list[tuple[Partition, slice]] = []
        for partition in partitions:
            is_copied = disk.is_stored(partition) or is_on_gpu(partition["data"]) != on_gpu
            rows, features = partition["data"].shape
            batch_rows = batch_bytes // (4 * features) if is_copied else rows
            self._batches += [
                (partition, each) for each in batch_bounds(partition, max(batch_rows, 1))
            ]
        super().__init__(cache_prefix=cache_prefix, on_host=on_gpu, min_cache_page_bytes=page_bytes)

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next:
            disk.release_pages(self._batches[self._next - 1][0])
        if self._next == len(self._batches):
            return False
        partition, rows = self._batches[self._next]
        arrays = _dmatrix_arguments({k: a[rows] for k, a in partition.items() if k != "statistics"})
        input_data(
            **{name: moved(a, self._on_gpu) for name, a in arrays.items()}, **self._feature_info
        )
        self._next += 1
        return True


def _matrix(
    partitions: list[Partition],
    config: TrainConfig,
    rank: RankConfig,
    params: dict[str, Any],
    binned: bool,
    cache_prefix: str | None,
    ref: xgboost.DMatrix | None = None,
) -> xgboost.DMatrix:
    on_gpu = params["device"] == "cuda"
    if not binned or (len(partitions) > 1 and "query" in partitions[0]):
        partitions = [
            join([disk.load(partition) for partition in partitions], rank.tier is Tier.GPU)
        ]
    feature_info = {"feature_names": config.feature_names, "feature_types": config.feature_types}
    options = {"nthread": params["nthread"], "enable_categorical": True}
    if not binned:
        return xgboost.DMatrix(**_dmatrix_arguments(partitions[0]), **feature_info, **options)
    if cache_prefix and on_gpu:
        # XGBoost would keep pages in up to half of the GPU's memory, free or not.
        options["cache_host_ratio"] = 1.0
    kind = xgboost.ExtMemQuantileDMatrix if cache_prefix else xgboost.QuantileDMatrix
    page_bytes = rank.page_bytes if cache_prefix and on_gpu else None
    batches = _Batches(partitions, feature_info, on_gpu, cache_prefix, rank.batch_bytes, page_bytes)
    return kind(batches, ref=ref, max_bin=max_bin_of(params), **options)


def _dmatrix_arguments(partition: Partition) -> dict[str, Any]:
    """In ranking, XGBoost wants one weight for each query."""
    arrays = {name: partition[name] for name in (*FLOAT_ARRAYS, "qid") if name in partition}
    if "query" in partition and "weight" in partition:
        arrays["weight"] = query_weights(partition)
    return arrays


def _empty_partition(like: Partition) -> Partition:
    rows = np.empty((0, like["data"].shape[1]), "float32")
    return {"data": rows, "label": np.empty(0, "float32"), "statistics": Statistics()}
