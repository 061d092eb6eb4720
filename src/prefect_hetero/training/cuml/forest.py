"""Trains a random forest on the GPU pool."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, Literal

import numpy as np
from distributed import get_worker
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.devices import arrays_for, moved
from prefect_hetero.dataset.dataset import Dataset, count_rows
from prefect_hetero.dataset.partitions import Partition, even_sizes, join_features
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.forest import MISSING, ForestEngine, import_treelite, missing_goes_left
from prefect_hetero.models.model import Model
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.training.cuml import settings
from prefect_hetero.training.cuml.fitting import (
    Chunk,
    as_dask_array,
    feature_chunks,
    leased_group,
    supervise,
)
from prefect_hetero.training.worker_group import WorkerGroup
from prefect_hetero.training.xgboost.matrix import HeteroDMatrix, check_in_memory, make_dmatrix

_NAMES = {"regressor": "RandomForestRegressor", "classifier": "RandomForestClassifier"}


@task(tags=["gpu"], cache_policy=NO_CACHE)
@Builtin(computes_once=True)
def train_forest(
    data: Any,
    *,
    label: Hashable | None = None,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    kind: Literal["regressor", "classifier"] | None = None,
    params: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Model:
    """Train a random forest with cuML, or with scikit-learn where the GPU pool has no GPU.

    Args:
        data: A dataframe, or a matrix from `make_dmatrix`, which has chosen its columns already.
        label: The column to predict.
        features: The columns to predict from. By default all others.
        exclude: Columns that are not features.
        kind: By default, a classifier if the label is text or a few numbers 0, 1, 2 and so on.
        params: cuML's parameters, such as n_estimators, max_depth and random_state.
        workers: The most GPU workers to take. By default all.
    """
    context, chosen = require_context("train_forest"), settings.forest_parameters(params)
    max_workers = None if workers is None else settings.count("workers", workers)
    if kind not in (None, *_NAMES):
        raise HeteroError(f"`kind` must be 'regressor' or 'classifier', not {kind!r}.")
    import_treelite()
    dataset = _as_dataset(data, label, features, exclude)
    metadata = dataset.metadata
    chosen_kind, classes = settings.forest_kind(kind, chosen, metadata, dataset.statistics)
    if kind is None:
        log_notice(
            f"No kind of forest was given. The label {metadata.label!r} suggests a {chosen_kind}."
        )

    with leased_group(context, "train_forest", max_workers) as group:
        rows = feature_chunks(dataset, group, _forest_features)
        labels = _label_chunks(
            dataset, group, "int32" if chosen_kind == "classifier" else "float32"
        )
        fit = _with_cuml if group.has_gpus else _with_scikit_learn
        forest = supervise(group, lambda: fit(_NAMES[chosen_kind], chosen, rows, labels, group))
    metadata = replace(metadata, classes=classes, parameters=chosen, device=group.device)
    return Model(ForestEngine(missing_goes_left(forest)), None, metadata)


def _as_dataset(
    data: Any,
    label: Hashable | None,
    features: Iterable[Hashable] | None,
    exclude: Iterable[Hashable],
) -> Dataset:
    if not isinstance(data, HeteroDMatrix):
        if label is None:
            raise HeteroError("train_forest needs the column to predict. Give it as `label`.")
        columns: dict[str, Any] = {"label": label, "features": features, "exclude": exclude}
        data = make_dmatrix.fn(data, external_memory=False, **columns)
    elif features is not None or exclude or str(label) not in ("None", data.dataset.metadata.label):
        raise HeteroError("A matrix has its columns already. Name them in `make_dmatrix`.")
    dataset: Dataset = data.dataset
    check_in_memory(dataset, "train_forest")
    return dataset


def _label_chunks(dataset: Dataset, group: WorkerGroup, dtype: str) -> list[Chunk]:
    chunks = []
    for address, refs in dataset.assign(group.addresses).items():
        if refs:
            futures = [ref.future for ref in refs]
            labels = group.submit(address, _forest_labels, futures, dtype, group.has_gpus)
            chunks.append(Chunk(labels, address, (count_rows(refs),), dtype))
    return chunks


def _forest_features(partitions: Sequence[Partition], on_gpu: bool) -> Any:
    if partitions[0].keys() & {"weight", "query", "base_margin"}:
        raise HeteroError(
            "A forest takes no `weight`, `group` or `base_margin`. Make the matrix without them."
        )
    rows = join_features(partitions, on_gpu)
    return arrays_for(on_gpu).fmax(rows, MISSING, out=rows)


def _forest_labels(partitions: Sequence[Partition], dtype: str, on_gpu: bool) -> Any:
    labels = [moved(partition["label"], on_gpu) for partition in partitions]
    return arrays_for(on_gpu).concatenate(labels).astype(dtype)


def _with_cuml(
    name: str, params: dict[str, Any], rows: list[Chunk], labels: list[Chunk], group: WorkerGroup
) -> Any:
    kind = getattr(import_module("cuml.dask.ensemble"), name)
    forest = kind(client=group.context.client, workers=[chunk.worker for chunk in rows], **params)
    forest.fit(as_dask_array(rows, group), as_dask_array(labels, group))
    return forest.get_combined_model().as_treelite()


def _with_scikit_learn(
    name: str, params: dict[str, Any], rows: list[Chunk], labels: list[Chunk], group: WorkerGroup
) -> Any:
    """Each tree sees all the rows, as with cuML, so the trees are divided among the workers."""
    counts = even_sizes(params["n_estimators"], min(len(rows), params["n_estimators"]))
    seeds = np.random.SeedSequence(params["random_state"]).generate_state(len(counts)).tolist()
    x, y = [chunk.future for chunk in rows], [chunk.future for chunk in labels]
    common = settings.for_scikit_learn(params)
    futures = [
        group.submit(
            chunk.worker, _grow, name, common | {"n_estimators": count, "random_state": seed}, x, y
        )
        for chunk, count, seed in zip(rows, counts, seeds, strict=False)
    ]
    model, forests = import_treelite().Model, group.context.client.gather(futures)
    return model.concatenate([model.deserialize_bytes(forest) for forest in forests])


def _grow(name: str, params: dict[str, Any], rows: list[Any], labels: list[Any]) -> bytes:
    forest = getattr(import_module("sklearn.ensemble"), name)(
        n_jobs=get_worker().state.nthreads, **params
    )
    # scikit-learn adds all values up to see whether they are finite.
    with np.errstate(over="ignore", invalid="ignore"):
        forest.fit(np.concatenate(rows), np.concatenate(labels))
    return bytes(import_module("treelite.sklearn").import_model(forest).serialize_bytes())
