"""Finds clusters on the GPU pool."""

from collections.abc import Hashable, Iterable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of
from prefect_hetero.data.devices import moved
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.kmeans import KMeansEngine
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.training.cuml import settings
from prefect_hetero.training.cuml.points import Points, choose_features
from prefect_hetero.training.cuml.team import Share, Team, team


@task(tags=["gpu"], cache_policy=NO_CACHE)
@builtin
def train_kmeans(
    frame: Any,
    *,
    clusters: int = 8,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    params: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Model:
    """Find clusters with cuML's KMeans, or scikit-learn's where the GPU pool has no card.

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
    most = None if workers is None else settings.count("workers", workers)
    columns, dtypes = choose_features(frame, features, exclude), dtypes_of(frame)
    points = Points.of(frame, columns, [], context)
    if (rows := sum(points.sizes)) < clusters:
        raise HeteroError(
            f"{clusters:,} clusters need as many rows, but the data has {rows:,}. Ask for fewer, "
            "or check any filter before this step."
        )
    with team(context, "train_kmeans", most) as leased:
        shares = points.deal(leased, points.mean, least=clusters)
        fit = _with_cuml if leased.has_cards else _with_scikit_learn
        centres, inertia = leased.watch(lambda: fit(chosen, shares, leased))
    recipe = ModelMetadata(
        features=[str(name) for name in columns],
        types={str(name): str(dtypes[name]) for name in columns},
        parameters=chosen,
        rows=rows,
        device=leased.device,
    )
    engine = KMeansEngine(centres.astype("float64") + points.mean)
    return Model(engine, {"train": {"inertia": [float(inertia)]}}, recipe)


def _with_cuml(params: dict[str, Any], shares: list[Share], team: Team) -> tuple[Any, Any]:
    kmeans = import_module("cuml.dask.cluster").KMeans(client=team.context.client, **params)
    kmeans.fit(team.stacked(shares))
    return moved(kmeans.get_combined_model().cluster_centers_, False), kmeans.inertia_


def _with_scikit_learn(params: dict[str, Any], shares: list[Share], team: Team) -> tuple[Any, Any]:
    return team.submit(shares[0].home, _cluster, params, [s.future for s in shares]).result()


def _cluster(params: dict[str, Any], rows: list[Any]) -> tuple[Any, Any]:
    kmeans = import_module("sklearn.cluster").KMeans(copy_x=False, **params)
    kmeans.fit(np.concatenate(rows))
    return kmeans.cluster_centers_, kmeans.inertia_
