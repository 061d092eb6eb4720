"""Trains XGBoost on the GPU pool."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from dask.base import tokenize
from distributed import get_worker
from prefect import task
from prefect.cache_policies import NO_CACHE
from xgboost.dask import DaskDMatrix

from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models import packing
from prefect_hetero.models.checkpoints import Checkpoint
from prefect_hetero.models.collective import WorkerLost, train_together
from prefect_hetero.models.columns import listed
from prefect_hetero.models.crew import leased, muster
from prefect_hetero.models.files import Folder
from prefect_hetero.models.keeper import Keeper
from prefect_hetero.models.matrix import HeteroDMatrix, Piece
from prefect_hetero.models.model import Model, Recipe
from prefect_hetero.models.parameters import check_parameters, with_objective
from prefect_hetero.models.rank import Course
from prefect_hetero.placement.scope import Scope, require_scope
from prefect_hetero.placement.telling import Meter, tell, warn

_ATTEMPTS = 4
# These say how a model is computed, not what it is, so a checkpoint may go on without them.
_MACHINE_PARAMETERS = ("device", "nthread", "n_jobs", "verbosity")


@task(tags=["gpu"], cache_policy=NO_CACHE)
def train_xgboost(
    matrix: DaskDMatrix,
    *,
    params: Mapping[str, Any] | None = None,
    rounds: int = 100,
    evals: Mapping[str, DaskDMatrix] | None = None,
    early_stopping_rounds: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    storage: Any = None,
    resume: bool = True,
    checkpoint_seconds: float = 5,
    checkpoint_rounds: int | None = None,
    workers: int | None = None,
    min_workers: int = 1,
) -> Model:
    """Train on the GPU workers, going on from the last checkpoint if one of them is lost.

    Args:
        matrix: The rows to train on, from `make_dmatrix`.
        params: XGBoost's parameters. The objective is inferred from the label if none is given.
        rounds: How many boosting rounds the model is to have.
        evals: Matrices to score after each round, by name. By default, the training rows.
        early_stopping_rounds: Stop once the last metric of the last of `evals` has gone this many
            rounds without improving.
        checkpoint: A folder or URL for checkpoints, which a later run can go on from.
        storage: The Block with the credentials for `checkpoint`.
        resume: Whether to go on from the checkpoints in the folder, or to replace them.
        checkpoint_seconds: The time between checkpoints.
        checkpoint_rounds: Make one every so many rounds as well.
        workers: The most GPU workers to take. By default all.
        min_workers: The fewest GPU workers to start, or go on, with.
    """
    scope = require_scope("train_xgboost")
    _check_counts(
        rounds=rounds,
        early_stopping_rounds=early_stopping_rounds,
        checkpoint_rounds=checkpoint_rounds,
        workers=workers,
        min_workers=min_workers,
    )
    if early_stopping_rounds and not evals:
        raise HeteroError("early_stopping_rounds needs a validation set. Give one in `evals`.")
    if workers and workers < min_workers:
        raise HeteroError(f"workers ({workers}) is below min_workers ({min_workers}). Raise it.")
    matrices, sets = _gather_matrices(matrix, evals or {"train": matrix})
    train = matrices[0]
    chosen, inferred = with_objective(params or {}, train._facts.labels)
    check_parameters(chosen)
    if inferred:
        tell(inferred)

    folder = None if checkpoint is None else Folder(checkpoint, storage)
    origin = {
        "data": [sets, [_fingerprint(each, scope) for each in matrices] if folder else None],
        "features": train._features,
        "parameters": {k: v for k, v in chosen.items() if k not in _MACHINE_PARAMETERS},
    }
    course = Course(
        chosen,
        rounds,
        list(train.feature_names or ()),
        sets,
        early_stopping_rounds,
        checkpoint_seconds,
        checkpoint_rounds,
        origin,
        scope.label,
        note=tokenize([piece.future.key for piece in train._pieces], origin, rounds),
    )
    keeper = Keeper(course, folder, scope)
    if not resume:
        keeper.discard_earlier()
    pieces = [_in_order_of(train, each, scope) for each in matrices]
    final, device = _train(course, pieces, keeper, workers, min_workers, scope)

    if early_stopping_rounds:
        best, score = histories.best_round(final.history)
        final.booster.set_attr(best_iteration=str(best), best_score=str(score))
    model = Model(final.booster, train._features, final.history)
    model._recipe = Recipe(train._label, train._types, {}, chosen, train.num_row(), device)
    return model


def _train(
    course: Course,
    matrices: list[list[Piece]],
    keeper: Keeper,
    most: int | None,
    least: int,
    scope: Scope,
) -> tuple[Checkpoint, str]:
    """Return the finished training, and the kind of device that finished it."""
    own = [] if scope.flow_client else [get_worker().contact_address]
    attempt = 0
    while True:
        attempt += 1
        if start := keeper.latest():
            tell(f"Training resumes from the checkpoint at round {start.rounds}.")
            stalled = histories.has_stalled(start.history, course.early_stopping_rounds)
            if stalled or start.rounds == course.rounds:
                keeper.finish(None)
                return start, ""
        try:
            with (
                leased(scope, most, least, own) as workers,
                Meter(scope, "Training", course.rounds) as meter,
            ):
                crew = muster(scope, workers)
                has_cards = any(card for _, card in crew.values())
                device = "cuda" if has_cards and course.params.get("device") != "cpu" else "cpu"

                def on_progress(done: int, scores: str, saved: int, meter: Meter = meter) -> None:
                    meter.update(done, scores)
                    keeper.store(saved)

                this = replace(
                    course,
                    params=course.params | {"device": device},
                    start=start and start.to_bytes(),
                )
                raw = train_together(this, matrices, crew, scope, on_progress)
        except WorkerLost as lost:
            if attempt == _ATTEMPTS:
                raise HeteroError(
                    f"{lost} That has happened {_ATTEMPTS} times, so training is given up. If the "
                    "worker's log speaks of memory, raise its limit or add GPU workers."
                ) from None
            warn(f"{lost} Training resumes on the workers that are there (attempt {attempt + 1}).")
        else:
            keeper.finish(raw)
            return Checkpoint.from_bytes(raw), device


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        optional = count is None and name not in ("rounds", "min_workers")
        if not optional and not (isinstance(count, Integral) and count >= 1):
            raise HeteroError(f"{name} must be a whole number of at least 1, not {count!r}.")


def _gather_matrices(matrix: Any, evals: Any) -> tuple[list[HeteroDMatrix], dict[str, int]]:
    """List the distinct matrices, the training one first, and say which each set is."""
    if not isinstance(evals, Mapping):
        raise HeteroError('`evals` must map names to matrices, as in {"valid": matrix}.')
    distinct: dict[Any, HeteroDMatrix] = {}
    indexes = []
    for each in [matrix, *evals.values()]:
        if not isinstance(each, HeteroDMatrix):
            raise HeteroError(
                f"train_xgboost needs matrices from `make_dmatrix`, but was given a "
                f"{type(each).__name__}. Pass the frame through `make_dmatrix` first."
            )
        distinct.setdefault(key := each._pieces[0].future.key, each)
        indexes.append(list(distinct).index(key))
    return list(distinct.values()), dict(zip(map(str, evals), indexes[1:], strict=True))


def _in_order_of(train: HeteroDMatrix, other: HeteroDMatrix, scope: Scope) -> list[Piece]:
    """Return another matrix's pieces, with its features matched to the training ones by name."""
    if other._features == train._features:
        return other._pieces
    if missing := [name for name in train._features if name not in other._features]:
        raise HeteroError(
            f"A validation set lacks the feature {listed(missing)}, which the training set has. "
            "Give both the same `features`."
        )
    order = [other._features.index(name) for name in train._features]
    options = {"allow_other_workers": True, "pure": False}
    return [
        replace(
            p,
            future=scope.client.submit(
                packing.select, p.future, order, workers=[p.home], **options
            ),
        )
        for p in other._pieces
    ]


def _fingerprint(matrix: HeteroDMatrix, scope: Scope) -> str:
    sums = scope.client.map(packing.fingerprint, [p.future for p in matrix._pieces], pure=False)
    return f"{matrix.num_row()}:{sum(scope.client.gather(sums)) % 2**64:016x}"
