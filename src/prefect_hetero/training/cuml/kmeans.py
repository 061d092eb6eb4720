"""Finds clusters on the GPU pool."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.devices import moved
from prefect_hetero.dataset.ordered import pack_in_order
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.kmeans import KMeansEngine
from prefect_hetero.models.model import Model
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.training.cuml import settings
from prefect_hetero.training.cuml.fitting import (
    Chunk,
    as_dask_array,
    centred_chunks,
    choose_features,
    leased_group,
    supervise,
)
from prefect_hetero.training.worker_group import WorkerGroup


@task(tags=["gpu"], cache_policy=NO_CACHE)
@Builtin(computes_once=True)
def train_kmeans(
    frame: Any,
    *,
    clusters: int = 8,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    params: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Model:
    """Find clusters with cuML's KMeans, or scikit-learn's where the GPU pool has no GPU.

    The model's `estimator` is the array of centres, and `predict` gives each row's nearest.

    Args:
        frame: The rows to cluster.
        clusters: How many clusters to find.
        features: The columns to measure distances in, as they are. By default all.
        exclude: Columns that are not features.
        params: Any of max_iter, tol, n_init and random_state.
        workers: The most GPU workers to take. By default all.
    """
    context, frame = require_context("train_kmeans"), as_dask_frame(frame, "train_kmeans")
    chosen = settings.kmeans_parameters(clusters, params)
    max_workers = None if workers is None else settings.count("workers", workers)
    dataset = pack_in_order(frame, choose_features(frame, features, exclude), context)
    if (rows := dataset.statistics.rows) < clusters:
        raise HeteroError(
            f"{clusters:,} clusters need as many rows, but the data has {rows:,}. Ask for fewer, "
            "or check any filter before this step."
        )
    origin = dataset.statistics.feature_means
    with leased_group(context, "train_kmeans", max_workers) as group:
        chunks = centred_chunks(dataset, group, origin, min_rows=clusters)
        fit = _with_cuml if group.has_gpus else _with_scikit_learn
        centres, inertia = supervise(group, lambda: fit(chosen, chunks, group))
    metadata = replace(dataset.metadata, parameters=chosen, device=group.device)
    engine = KMeansEngine(centres.astype("float64") + origin)
    return Model(engine, {"train": {"inertia": [float(inertia)]}}, metadata)


def _with_cuml(params: dict[str, Any], chunks: list[Chunk], group: WorkerGroup) -> tuple[Any, Any]:
    kmeans = import_module("cuml.dask.cluster").KMeans(client=group.context.client, **params)
    kmeans.fit(as_dask_array(chunks, group))
    return moved(kmeans.get_combined_model().cluster_centers_, False), kmeans.inertia_


def _with_scikit_learn(
    params: dict[str, Any], chunks: list[Chunk], group: WorkerGroup
) -> tuple[Any, Any]:
    rows = [chunk.future for chunk in chunks]
    return group.submit(chunks[0].worker, _cluster, params, rows).result()


def _cluster(params: dict[str, Any], rows: list[Any]) -> tuple[Any, Any]:
    kmeans = import_module("sklearn.cluster").KMeans(copy_x=False, **params)
    kmeans.fit(np.concatenate(rows))
    return kmeans.cluster_centers_, kmeans.inertia_
