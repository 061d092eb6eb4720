"""Makes XGBoost's matrices from a worker's partitions, and keeps binned ones for later."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np
import xgboost
from distributed import get_worker

from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.dataset import disk
from prefect_hetero.dataset.capacity import Tier, Workload, is_out_of_memory
from prefect_hetero.dataset.partitions import (
    FLOAT_ARRAYS,
    Partition,
    Statistics,
    batch_bounds,
    join,
    query_weights,
)
from prefect_hetero.execution.cache import cache
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.xgboost.bins import BinEdges
from prefect_hetero.training.xgboost.callback import on_any_worker
from prefect_hetero.training.xgboost.config import Hooks, RankConfig, TrainConfig
from prefect_hetero.training.xgboost.parameters import is_binned, max_bin_of

# XGBoost holds two batches at once. But for each that it has seen, it keeps some memory too.
CPU_BATCH_BYTES, GPU_BATCH_BYTES = 2**26, 2**28


class Matrices:
    """One rank's matrices for one training. On exit, the binned ones go to the worker's cache.

    Attributes:
        edges: What the rows are binned by, once they are.
    """

    def __init__(
        self,
        inputs: list[list[Partition]],
        config: TrainConfig,
        rank: RankConfig,
        params: dict[str, Any],
        hooks: Hooks,
        cache_prefix: str | None,
    ) -> None:
        self.edges = config.bin_edges
        self._inputs, self._config, self._rank, self._params = inputs, config, rank, params
        self._cache_prefix, self._on_gpu = cache_prefix, params["device"] == "cuda"
        self._matrices: list[xgboost.DMatrix] = []
        # The user's functions are handed the matrices, and could give them other labels or weights.
        self._may_change = bool(hooks.objective or hooks.metric)
        self._checksums: list[bytes] = []
        # The first so many matrices are kept. External memory's pages last for one training.
        self._kept = len(inputs) if config.bin_validation_sets else 1
        if cache_prefix or not is_binned(params):
            self._kept = 0

    def get(self, reference: xgboost.DMatrix | None) -> list[xgboost.DMatrix]:
        """Return the matrices, the training one first. `reference` has the known edges, if any."""
        found = self._take_cached()
        cache.shrink_to(self._rank.spare_bytes, self._on_gpu)
        binned = is_binned(self._params)
        train = found.get(0) or self._build(self._inputs[0], binned, reference)
        if binned and not self.edges:
            self.edges = BinEdges.of(train)
            if self._rank.number == 0:
                context = PlacementContext(self._config.annotation, folder="")
                context.ask(
                    RunStore.keep_first, self._config.bins_key, self.edges.to_text().encode()
                )
        matrices = [train]
        for index, partitions in enumerate(self._inputs[1:], 1):
            # A worker with no rows of a validation set must still help to compute its metric.
            partitions = partitions or [_empty_partition(self._inputs[0][0])]
            binned = self._config.bin_validation_sets
            matrices.append(found.get(index) or self._build(partitions, binned, train))
        self._matrices = matrices[: self._kept]
        self._checksums = [self._checksum(matrix) for matrix in self._matrices]
        return matrices

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        matrices, self._matrices = self._matrices, []
        if error and is_out_of_memory(error):
            cache.clear()
            return
        for index, matrix in enumerate(matrices):
            if self._checksum(matrix) == self._checksums[index]:
                size = Workload(matrix.num_row(), matrix.num_col(), 1, max_bin_of(self._params))
                partitions = self._inputs[0] + self._inputs[index]
                sources = [each["statistics"].lifetime for each in partitions]
                nbytes = size.binned_matrix(self._on_gpu)
                cache.put(self._key(index), matrix, nbytes, self._on_gpu, sources)
        cache.watch(get_worker())

    def _take_cached(self) -> dict[int, xgboost.DMatrix]:
        """Return the matrices that all ranks have kept. Building one takes all of them."""
        if not (self.edges and self._kept):
            return {}
        train, *others = [cache.take(self._key(index)) for index in range(self._kept)]
        # XGBoost takes a validation matrix only with the very matrix that was its `ref`.
        found = [
            train,
            *(each if train and each and each.ref() is train else None for each in others),
        ]
        is_missing = on_any_worker(*(matrix is None for matrix in found))
        if is_missing[0]:
            return {}
        return {index: each for index, each in enumerate(found) if each and not is_missing[index]}

    def _key(self, index: int) -> Hashable:
        assert self.edges
        keys, edges = self._rank.partition_keys, hashlib.sha256(self.edges.to_text().encode())
        # Several validation sets may have no rows on this worker.
        own = keys[index] if self._inputs[index] else index
        return keys[0], own, self._on_gpu, max_bin_of(self._params), edges.digest()

    def _checksum(self, matrix: xgboost.DMatrix) -> bytes:
        digest = hashlib.sha256()
        if self._may_change:
            for field in ("label", "weight", "base_margin", "feature_weights"):
                digest.update(field.encode() + matrix.get_float_info(field).tobytes())
            digest.update(matrix.get_uint_info("group_ptr").tobytes())
        return digest.digest()

    def _build(
        self, partitions: list[Partition], binned: bool, ref: xgboost.DMatrix | None
    ) -> xgboost.DMatrix:
        config, rank, params, on_gpu = self._config, self._rank, self._params, self._on_gpu
        cache_prefix = self._cache_prefix
        if not binned or (len(partitions) > 1 and "query" in partitions[0]):
            partitions = [
                join([disk.load(partition) for partition in partitions], rank.tier is Tier.GPU)
            ]
        feature_info = {
            "feature_names": config.feature_names,
            "feature_types": config.feature_types,
        }
        options = {"nthread": params["nthread"], "enable_categorical": True}
        if not binned:
            return xgboost.DMatrix(**_dmatrix_arguments(partitions[0]), **feature_info, **options)
        if cache_prefix and on_gpu:
            # XGBoost would keep pages in up to half of the GPU's memory, free or not.
            options["cache_host_ratio"] = 1.0
        kind = xgboost.ExtMemQuantileDMatrix if cache_prefix else xgboost.QuantileDMatrix
        page_bytes = rank.page_bytes if cache_prefix and on_gpu else None
        batches = _Batches(
            partitions, feature_info, on_gpu, cache_prefix, rank.batch_bytes, page_bytes
        )
        matrix = kind(batches, ref=ref, max_bin=max_bin_of(params), **options)
        if not cache_prefix:
            # The iterator is in a reference cycle, and would hold the rows until that is collected.
            batches.forget()
        return matrix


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

    def forget(self) -> None:
        self._batches, self._next = [], 0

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


def _dmatrix_arguments(partition: Partition) -> dict[str, Any]:
    """In ranking, XGBoost wants one weight for each query."""
    arrays = {name: partition[name] for name in (*FLOAT_ARRAYS, "qid") if name in partition}
    if "query" in partition and "weight" in partition:
        arrays["weight"] = query_weights(partition)
    return arrays


def _empty_partition(like: Partition) -> Partition:
    rows = np.empty((0, like["data"].shape[1]), "float32")
    return {"data": rows, "label": np.empty(0, "float32"), "statistics": Statistics()}
