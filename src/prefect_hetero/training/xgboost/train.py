"""Trains XGBoost on the GPU pool."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import xgboost
from dask.base import tokenize
from prefect import task
from prefect.cache_policies import NO_CACHE
from xgboost.callback import TrainingCallback
from xgboost.dask import DaskDMatrix

from prefect_hetero.dataset import disk, partitions
from prefect_hetero.dataset.pieces import HeteroDMatrix, bind
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import boosters
from prefect_hetero.models import history as histories
from prefect_hetero.models.files import Folder
from prefect_hetero.models.metadata import ENCODING
from prefect_hetero.models.model import Model, as_model, internals_of
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import PlacementContext, require_context
from prefect_hetero.training.worker_group import leased, muster, own_worker
from prefect_hetero.training.xgboost.checkpoint_manager import Keeper
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.collective import train_together
from prefect_hetero.training.xgboost.config import Course
from prefect_hetero.training.xgboost.continuation import continued
from prefect_hetero.training.xgboost.hooks import Hooks
from prefect_hetero.training.xgboost.parameters import (
    check_fit,
    check_parameters,
    choose_device,
    with_objective,
)
from prefect_hetero.training.xgboost.rank import is_binned
from prefect_hetero.training.xgboost.supervision import WorkerLost

_ATTEMPTS = 4
# These say how a model is computed, not what it is, so a checkpoint may go on without them.
_MACHINE_PARAMETERS = ("device", "nthread", "n_jobs", "verbosity")


@task(tags=["gpu"], cache_policy=NO_CACHE)
@builtin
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
    objective: Callable[..., Any] | None = None,
    metric: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    callbacks: Sequence[TrainingCallback] = (),
    model: Model | xgboost.Booster | str | os.PathLike[str] | None = None,
) -> Model:
    """Train on the GPU workers, going on from the last checkpoint if one of them is lost.

    Args:
        matrix: The rows to train on, from `make_dmatrix`.
        params: XGBoost's parameters. The objective is inferred from the label if none is given.
        rounds: How many boosting rounds to train, beyond those of `model`.
        evals: Matrices to score after each round, by name. By default, the training rows.
        early_stopping_rounds: Stop once the last metric of the last of `evals` has gone this many
            rounds without improving.
        checkpoint: A folder or URL for checkpoints, which a later run can go on from.
        storage: The Block with the credentials for `checkpoint` and `model`.
        resume: Whether to go on from the checkpoints in the folder, or to replace them.
        checkpoint_seconds: The time between checkpoints.
        checkpoint_rounds: Make one every so many rounds as well.
        workers: The most GPU workers to take. By default all.
        min_workers: The fewest GPU workers to start, or go on, with.
        objective: A function of raw scores and a DMatrix that gives gradients and hessians.
        metric: A function of predictions and a DMatrix that gives a name and a value. The
            workers' values are averaged by their rows.
        maximize: Whether early stopping wants the metric high. By default its name decides.
        callbacks: XGBoost callbacks. Each worker runs a copy.
        model: A model to add rounds to, or its path or URL. Its parameters are the defaults.
    """
    context = require_context("train_xgboost")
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
    if not (isinstance(checkpoint_seconds, Real) and checkpoint_seconds >= 0):
        raise HeteroError(f"checkpoint_seconds must be 0 or more, not {checkpoint_seconds!r}.")
    if not isinstance(params or {}, Mapping):
        raise HeteroError(f"`params` must be a dict, but is a {type(params).__name__}.")
    hooks = Hooks(objective, metric, callbacks or ())
    matrices, sets = _gather_matrices(matrix, evals or {"train": matrix})
    base, inherited = None, {}
    if model is not None:
        base, inherited, matrices[0] = _inherit(model, storage, matrices[0], context)
    train = matrices[0]
    chosen, inferred = with_objective(
        inherited | dict(params or {}), train._recipe, train._facts, custom=objective is not None
    )
    check_parameters(chosen)
    matrices = _line_up(matrices, sets, chosen, context)
    if not is_binned(chosen):
        for each in matrices:
            each.check_in_memory("This booster or tree method")
    if inferred:
        log_notice(inferred)

    folder = None if checkpoint is None else Folder(checkpoint, storage)
    encoding = repr([getattr(train._recipe, name) for name in ENCODING if name != "label"])
    origin = {
        "data": [sets, [_fingerprint(each, context) for each in matrices] if folder else None],
        "features": _digest(encoding.encode()),
        "parameters": {k: v for k, v in chosen.items() if k not in _MACHINE_PARAMETERS},
        "code": hooks.fingerprint(),
        "starting model": base and _digest(base.save_raw("ubj")),
    }
    first = base and Checkpoint(base, {}, origin, inherited=base.num_boosted_rounds())
    course = Course(
        params=chosen,
        rounds=rounds,
        feature_names=list(train.feature_names or ()),
        feature_types=list(train.feature_types or ()) or None,
        sets=sets,
        early_stopping_rounds=early_stopping_rounds,
        maximize=maximize,
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_rounds=checkpoint_rounds,
        origin=origin,
        annotation=context.annotation,
        # The given matrix's keys: those of a recoded one are new in each attempt.
        note=tokenize(
            sorted(f.key for fs in matrix.worker_map.values() for f in fs), origin, rounds
        ),
        hooks=hooks.pickled(),
        start=first.to_bytes() if first else None,
        # Inherited trees split between this matrix's bins, so binned rows would blur their scores.
        bins_validation=is_binned(chosen) and not (first and first.inherited),
    )
    keeper = Keeper(course, folder, context)
    if not resume:
        keeper.discard_earlier()
    final = _train(course, matrices, keeper, workers, min_workers, context)

    if early_stopping_rounds:
        best, score = histories.best_round(final.history, maximize)
        final.booster.set_attr(best_iteration=str(final.inherited + best), best_score=str(score))
    recipe = replace(train._recipe, parameters=chosen, device=final.device)
    boosters.store_encoding(final.booster, recipe)
    return Model(final.booster, final.history, recipe)


def _inherit(
    given: Any, storage: Any, train: HeteroDMatrix, context: PlacementContext
) -> tuple[xgboost.Booster, dict[str, Any], HeteroDMatrix]:
    """Return the booster to go on from, its parameters, and the matrix in its encoding."""
    model = as_model(given, storage, "train_xgboost")
    if not isinstance(internals_of(model).engine, boosters.XGBoostEngine):
        raise HeteroError(
            f"XGBoost cannot add rounds to a {internals_of(model).engine.kind} model."
        )
    recipe = continued(internals_of(model).metadata, train._recipe)
    train = bind(train, recipe, context, "the training set", "the model")
    booster = boosters.without_categories(internals_of(model).engine.best())
    booster.feature_names = train.feature_names
    params = {
        k: v
        for k, v in internals_of(model).metadata.parameters.items()
        if k not in _MACHINE_PARAMETERS
    }
    # The booster has its own starting score, which a parameter would overwrite.
    params.pop("base_score", None)
    return booster, params, train


def _line_up(
    matrices: list[HeteroDMatrix],
    sets: dict[str, int],
    params: dict[str, Any],
    context: PlacementContext,
) -> list[HeteroDMatrix]:
    """Check that each matrix suits the objective, and code the others as the training one is."""
    train, recipe = matrices[0], matrices[0]._recipe
    if len(recipe.classes) == 1:
        raise HeteroError(
            f"The label {recipe.label!r} is {recipe.classes[0]!r} in every row, so there is "
            "nothing to learn. Check the column, and any filter before this step."
        )
    check_fit(params, recipe, train._facts, "the training set")
    names, lined_up = {index: name for name, index in sets.items()}, [train]
    for index, other in enumerate(matrices[1:], 1):
        which = f"the set {names[index]!r}"
        for argument in ("group", "base_margin"):
            if bool(getattr(recipe, argument)) != bool(getattr(other._recipe, argument)):
                raise HeteroError(
                    f"Only one of the training set and {which} was made with `{argument}`. "
                    "Give it to both."
                )
        lined_up.append(other := bind(other, recipe, context, which, "the training set"))
        check_fit(params, other._recipe, other._facts, which)
    return lined_up


def _train(
    course: Course,
    matrices: list[HeteroDMatrix],
    keeper: Keeper,
    most: int | None,
    least: int,
    context: PlacementContext,
) -> Checkpoint:
    """Return the finished training."""
    attempt = 0
    while True:
        attempt += 1
        if start := keeper.latest():
            log_notice(f"Training resumes from the checkpoint at round {start.rounds}.")
            patience = course.early_stopping_rounds
            stalled = histories.has_stalled(start.history, patience, course.maximize)
            if stalled or start.ended or start.rounds == course.rounds:
                keeper.finish(None)
                return start
        try:
            with (
                leased(context, most, least, own_worker(context)) as workers,
                ProgressReporter(context, "Training", course.rounds, is_training=True) as meter,
            ):
                crew = muster(context, workers)
                device = choose_device(course.params, any(card for _, card in crew.values()))

                def on_progress(
                    done: int, scores: str, saved: int, meter: ProgressReporter = meter
                ) -> None:
                    meter.update(done, scores)
                    keeper.store(saved)

                this = replace(
                    course,
                    params=course.params | {"device": device},
                    start=start.to_bytes() if start else course.start,
                )
                raw = train_together(this, matrices, crew, context, on_progress)
        except WorkerLost as lost:
            if attempt == _ATTEMPTS:
                raise HeteroError(
                    f"{lost} That has happened {_ATTEMPTS} times, so training is given up. "
                    + lost.remedy
                ) from None
            warn(f"{lost} Training resumes on the workers that are there (attempt {attempt + 1}).")
        else:
            keeper.finish(raw)
            return Checkpoint.from_bytes(raw)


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


def _digest(raw: bytes | bytearray) -> str:
    return hashlib.sha256(raw).hexdigest()[:16]


def _fingerprint(matrix: HeteroDMatrix, context: PlacementContext) -> str:
    sums = context.client.map(_fingerprint_part, [p.future for p in matrix._pieces], pure=False)
    return f"{matrix.num_row()}:{sum(context.client.gather(sums)) % 2**64:016x}"


def _fingerprint_part(part: partitions.Part) -> int:
    checksum = partitions.fingerprint(disk.loaded(part))
    disk.put_down(part)
    return checksum
