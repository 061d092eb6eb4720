"""`make_dmatrix`, and the `DaskDMatrix` that presents a `Dataset` to XGBoost."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from distributed import Future
from prefect import task
from prefect.cache_policies import NO_CACHE
from xgboost.dask import DaskDMatrix

from prefect_hetero._compat.provenance import bookkeeping_columns
from prefect_hetero._compat.xgboost_dask import PreparingDaskDMatrix
from prefect_hetero.clusters.adaptive.policy import COLLECTIVE_TASK_NAME
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import moved
from prefect_hetero.dataset import disk
from prefect_hetero.dataset.capacity import Tier
from prefect_hetero.dataset.classes import as_positive
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.dataset.partitions import FLOAT_ARRAYS, Partition
from prefect_hetero.dataset.scatter import scatter, warn_if_imprecise
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.columns import Columns, booster_names, choose_columns
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import PlacementContext, require_context
from prefect_hetero.training.worker_group import WorkerGroup

# A text feature with more values than this, most of them in a single row, is probably an id.
_MANY_CATEGORIES = 100


class HeteroDMatrix(PreparingDaskDMatrix):
    """A `DaskDMatrix` whose rows are a `Dataset` on the GPU workers."""

    def __init__(self, dataset: Dataset) -> None:
        # DaskDMatrix's own constructor would persist a frame on any workers that Dask chooses.
        self.dataset = dataset
        self.feature_names = booster_names(dataset.metadata.features)
        self.feature_types = feature_types(dataset.metadata)
        self.enable_categorical = bool(dataset.metadata.categories)
        self.feature_weights, self.missing, self.is_quantile = None, np.nan, False
        self.worker_map = defaultdict(list)
        for ref in dataset.partitions:
            self.worker_map[ref.worker].append(ref.future)

    @property
    def partition_order(self) -> Any:  # type: ignore[override]
        raise HeteroError(
            "This matrix's rows are no longer in the frame's order, so predictions made from it "
            "could not be matched to them. Predict from the frame."
        )

    def prepare_partitions(self, futures: list[Future[Any]], worker: str) -> list[Future[Any]]:
        check_in_memory(self.dataset, "xgboost.dask")
        if self.dataset.tier is not Tier.STREAMED:
            return futures
        # `xgboost.dask` cannot stream, and would copy host rows several times over.
        return [f.client.submit(_to_device, f, workers=[worker], pure=False) for f in futures]

    def num_row(self) -> int:
        return self.dataset.statistics.rows

    def num_col(self) -> int:
        return len(self.dataset.metadata.features)

    def __repr__(self) -> str:
        size = f"{self.num_row()} rows by {self.num_col()} features"
        return f"<DaskDMatrix of {size}, on {len(self.worker_map)} worker(s)>"


@task(name=COLLECTIVE_TASK_NAME, tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@Builtin(computes_once=True)
def make_dmatrix(
    frame: Any,
    *,
    label: Hashable,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    weight: Hashable | None = None,
    group: Hashable | None = None,
    base_margin: Hashable | Sequence[Hashable] | None = None,
    ref: DaskDMatrix | None = None,
    external_memory: bool | None = None,
    positive: str | float | None = None,
    missing: float | str | None = None,
) -> DaskDMatrix:
    """Pack a dataframe into float32 on the CPU workers, and scatter it to the GPU workers.

    Args:
        frame: A Dask dataframe of pandas or cuDF partitions. A cuDF one is packed on its GPUs.
        label: The column to predict. Text or categories in it are classes.
        features: The columns to predict from. By default all others, except for partition keys
            and the file name column. Those of text or categories are categorical features.
        exclude: Columns that are not features.
        weight: The column of row weights.
        group: For ranking, the column that names each row's query. The rows need not be sorted.
        base_margin: The column of raw scores that boosting starts from, or one for each class.
        ref: A matrix whose features and categories this one is to share. Only a validation set
            for `xgboost.dask.train` needs it: `train_xgboost` does that itself.
        external_memory: Whether training keeps even the binned rows off the GPUs, which is
            slower. By default it does if they would not fit there. Ranking cannot.
        positive: The class of a two-class label that XGBoost sees as 1. By default it is the one
            that sorts last.
        missing: A value that means "missing" in the features, such as -999. The model keeps it.
            Give it for a validation set too, unless that has a `ref`.
    """
    context = require_context("make_dmatrix")
    frame = as_dask_frame(frame, "make_dmatrix")
    if ref is not None and not isinstance(ref, HeteroDMatrix):
        raise HeteroError(f"`ref` must come from `make_dmatrix`, but is a {type(ref).__name__}.")
    if ref is not None and missing is None:
        missing = ref.dataset.metadata.missing
    columns = matrix_columns(
        frame, label, features, exclude, weight, group, base_margin, positive, missing
    )
    dataset = scatter_to_pool(frame, columns, external_memory, context, "make_dmatrix", ref)
    return HeteroDMatrix(dataset)


def matrix_columns(
    frame: Any,
    label: Hashable,
    features: Iterable[Hashable] | None,
    exclude: Iterable[Hashable],
    weight: Hashable | None,
    group: Hashable | None,
    base_margin: Hashable | Sequence[Hashable] | None,
    positive: object,
    missing: object,
) -> Columns:
    """Check the arguments of `make_dmatrix` that name columns or their values."""
    dtypes, bookkeeping = dtypes_of(frame), bookkeeping_columns(frame)
    excluded = [str(name) for name in find(exclude, dtypes, "excluded")]
    columns = choose_columns(
        dtypes, label, features, excluded, weight, group, base_margin, bookkeeping
    )
    if features is None and (unused := bookkeeping - {*map(str, columns.all), *excluded}):
        log_notice(
            f"The features leave out {listed(sorted(unused))}, as a partition key, an index or a "
            "file's name says where a row is stored. To train on one, name it in `features`.",
            once=True,
        )
    return replace(columns, positive=as_positive(positive), missing=categories.as_missing(missing))


def scatter_to_pool(
    frame: Any,
    columns: Columns,
    external_memory: bool | None,
    context: PlacementContext,
    purpose: str,
    ref: HeteroDMatrix | None = None,
) -> Dataset:
    """Scatter the rows to all workers of the context's pool, and log what they hold."""
    if columns.group is not None:
        if external_memory:
            raise HeteroError("Ranking needs a worker's queries in memory. Drop external_memory.")
        external_memory = False
    workers = WorkerGroup.discover(context, purpose, measure=True)
    dataset = scatter(frame, columns, workers.memory, external_memory, context)
    if ref is not None:
        dataset = dataset.encoded_as(ref.dataset.metadata, context, "this frame", "`ref`")
    _log_summary(dataset, workers)
    return dataset


def feature_types(metadata: ModelMetadata) -> list[str] | None:
    """Return XGBoost's type of each feature, or None if all are numbers."""
    types = ["c" if name in metadata.categories else "float" for name in metadata.features]
    return types if metadata.categories else None


def check_in_memory(dataset: Dataset, needed_by: str) -> None:
    if dataset.tier is Tier.EXTERNAL:
        raise HeteroError(
            f"{needed_by} needs a matrix in memory, but this one is in external memory, as it is "
            "too large or that was asked for. Use `train_xgboost` with tree_method=hist, or "
            "add GPU workers."
        )


def _to_device(partition: Partition) -> Partition:
    partition = disk.load(partition)
    names = [name for name in (*FLOAT_ARRAYS, "qid") if name in partition]
    return partition | {name: moved(partition[name], True) for name in names}


def _log_summary(dataset: Dataset, workers: WorkerGroup) -> None:
    metadata, rows = dataset.metadata, dataset.statistics.rows
    warn_if_imprecise(dataset.statistics)
    for name, levels in [*metadata.categories.items(), (metadata.label, metadata.classes)]:
        if categories.is_mostly_numbers(tuple(levels)):
            warn(
                f"The column {name!r} is text, so each of its {len(levels):,} values is a "
                "category, though nearly all look like numbers. If they are, convert it first."
            )
        elif len(levels) > max(_MANY_CATEGORIES, rows / 2):
            warn(
                f"The column {name!r} has {len(levels):,} different values in "
                f"{rows:,} rows. If it is an id, leave it out with `exclude`."
            )
    if metadata.categories:
        log_notice(f"The categorical features are {listed(metadata.categories)}.", once=True)
    counts = ", ".join(
        f"{sum(ref.rows for ref in dataset.partitions if ref.worker == address):,} on {worker.name}"
        for address, worker in workers.workers.items()
    )
    log_notice(f"The matrix has {rows:,} rows by {len(metadata.features)} features: {counts}.")
