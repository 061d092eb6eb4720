"""Trains a random forest on the GPU pool."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, Literal

import numpy as np
from distributed import get_worker
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.devices import arrays_for, moved, put
from prefect_hetero.dataset import partitions
from prefect_hetero.dataset.pieces import HeteroDMatrix
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.forest import MISSING, ForestEngine, import_treelite, missing_goes_left
from prefect_hetero.models.model import Model
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.training.cuml import settings
from prefect_hetero.training.cuml.points import even
from prefect_hetero.training.cuml.team import Share, Team, team
from prefect_hetero.training.xgboost.collective import assign
from prefect_hetero.training.xgboost.matrix import make_dmatrix

_NAMES = {"regressor": "RandomForestRegressor", "classifier": "RandomForestClassifier"}


@task(tags=["gpu"], cache_policy=NO_CACHE)
@builtin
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
    """Train a random forest with cuML, or with scikit-learn where the GPU pool has no card.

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
    most = None if workers is None else settings.count("workers", workers)
    if kind not in (None, *_NAMES):
        raise HeteroError(f"`kind` must be 'regressor' or 'classifier', not {kind!r}.")
    import_treelite()
    matrix = _as_matrix(data, label, features, exclude)
    made, classes = settings.forest_kind(kind, chosen, matrix._recipe, matrix._facts)
    if kind is None:
        log_notice(
            f"No kind of forest was given. The label {matrix._recipe.label!r} suggests a {made}."
        )

    with team(context, "train_forest", most) as leased:
        rows, labels = _deal(matrix, "int32" if made == "classifier" else "float32", leased)
        fit = _with_cuml if leased.has_cards else _with_scikit_learn
        forest = leased.watch(lambda: fit(_NAMES[made], chosen, rows, labels, leased))
    recipe = replace(matrix._recipe, classes=classes, parameters=chosen, device=leased.device)
    return Model(ForestEngine(missing_goes_left(forest)), None, recipe)


def _as_matrix(data: Any, label: Hashable | None, features: Any, exclude: Any) -> HeteroDMatrix:
    if not isinstance(data, HeteroDMatrix):
        if label is None:
            raise HeteroError("train_forest needs the column to predict. Give it as `label`.")
        columns: dict[str, Any] = {"label": label, "features": features, "exclude": exclude}
        data = make_dmatrix.fn(data, external_memory=False, **columns)
    elif features is not None or exclude or str(label) not in ("None", data._recipe.label):
        raise HeteroError("A matrix has its columns already. Name them in `make_dmatrix`.")
    matrix: HeteroDMatrix = data
    matrix.check_in_memory("train_forest")
    return matrix


def _deal(matrix: HeteroDMatrix, dtype: str, team: Team) -> tuple[list[Share], list[Share]]:
    """Return the rows and the labels, with one array of each on every worker that has any."""
    rows, labels = [], []
    shares = assign(matrix._pieces, list(team.crew))
    sizes = {at: sum(piece.rows for piece in pieces) for at, pieces in shares.items() if pieces}
    team.check_room({at: 4 * size * matrix.num_col() for at, size in sizes.items()})
    for address, size in sizes.items():
        held = [piece.future for piece in shares[address]]
        x = team.submit(address, _rows, held, team.has_cards)
        y = team.submit(address, _labels, held, dtype, team.has_cards)
        rows.append(Share(x, address, (size, matrix.num_col())))
        labels.append(Share(y, address, (size,), dtype))
    return rows, labels


def _rows(held: Sequence[partitions.Part], on_gpu: bool) -> Any:
    if held[0].keys() & {"weight", "query", "base_margin"}:
        raise HeteroError(
            "A forest takes no `weight`, `group` or `base_margin`. Make the matrix without them."
        )
    xp, blocks, start = arrays_for(on_gpu), [part["data"] for part in held], 0
    rows = xp.empty((sum(map(len, blocks)), blocks[0].shape[1]), "float32")
    for block in blocks:
        put(rows, slice(start, start := start + len(block)), block[:])
    return xp.fmax(rows, MISSING, out=rows)


def _labels(held: Sequence[partitions.Part], dtype: str, on_gpu: bool) -> Any:
    labels = [moved(part["label"], on_gpu) for part in held]
    return arrays_for(on_gpu).concatenate(labels).astype(dtype)


def _with_cuml(
    name: str, params: dict[str, Any], rows: list[Share], labels: list[Share], team: Team
) -> Any:
    kind = getattr(import_module("cuml.dask.ensemble"), name)
    forest = kind(client=team.context.client, workers=[share.home for share in rows], **params)
    forest.fit(team.stacked(rows), team.stacked(labels))
    return forest.get_combined_model().as_treelite()


def _with_scikit_learn(
    name: str, params: dict[str, Any], rows: list[Share], labels: list[Share], team: Team
) -> Any:
    """Each tree sees all the rows, as with cuML, so the workers share out the trees."""
    counts = even(params["n_estimators"], min(len(rows), params["n_estimators"]))
    seeds = np.random.SeedSequence(params["random_state"]).generate_state(len(counts)).tolist()
    x, y, common = [s.future for s in rows], [s.future for s in labels], settings.for_scikit_learn
    groves = [
        team.submit(
            share.home, _grow, name, common(params) | {"n_estimators": n, "random_state": s}, x, y
        )
        for share, n, s in zip(rows, counts, seeds, strict=False)
    ]
    model = import_treelite().Model
    return model.concatenate(
        [model.deserialize_bytes(g) for g in team.context.client.gather(groves)]
    )


def _grow(name: str, params: dict[str, Any], rows: list[Any], labels: list[Any]) -> bytes:
    forest = getattr(import_module("sklearn.ensemble"), name)(
        n_jobs=get_worker().state.nthreads, **params
    )
    # scikit-learn adds all values up to see whether they are finite.
    with np.errstate(over="ignore", invalid="ignore"):
        forest.fit(np.concatenate(rows), np.concatenate(labels))
    return bytes(import_module("treelite.sklearn").import_model(forest).serialize_bytes())
