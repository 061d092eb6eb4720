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
from prefect.blocks.core import Block
from prefect.cache_policies import NO_CACHE
from xgboost.callback import EarlyStopping, TrainingCallback
from xgboost.dask import DaskDMatrix

from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models.booster_files import store_encoding
from prefect_hetero.models.columns import booster_names
from prefect_hetero.models.files import Folder
from prefect_hetero.models.metadata import ENCODING
from prefect_hetero.models.model import Model
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import PlacementContext, require_context
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.worker_group import WorkerGroup, lease_workers
from prefect_hetero.training.xgboost.attempt import Inputs, run_attempt
from prefect_hetero.training.xgboost.bins import BinEdges
from prefect_hetero.training.xgboost.checkpoints import Checkpoint, CheckpointManager
from prefect_hetero.training.xgboost.config import Hooks, TrainConfig
from prefect_hetero.training.xgboost.constraints import with_positions
from prefect_hetero.training.xgboost.failures import WorkerLost
from prefect_hetero.training.xgboost.fingerprint import UnknownCode
from prefect_hetero.training.xgboost.inputs import align_sets, distinct_datasets, inherit
from prefect_hetero.training.xgboost.matrix import check_in_memory, feature_types
from prefect_hetero.training.xgboost.parameters import (
    MACHINE_PARAMETERS,
    check_parameters,
    choose_device,
    drops_trees,
    is_binned,
    max_bin_of,
    needs_one_worker,
    with_objective,
)
from prefect_hetero.training.xgboost.summary import diagnose

_ATTEMPTS = 4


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
    storage: Block | str | None = None,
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
    """Train on the GPU workers, resuming from the last checkpoint if one of them is lost.

    Args:
        matrix: The rows to train on, from `make_dmatrix`.
        params: XGBoost's parameters. The objective is inferred from the label if none is given.
        rounds: How many boosting rounds to train, beyond those of `model`.
        evals: Matrices to score after each round, by name. By default, the training rows.
        early_stopping_rounds: Stop once the last metric of the last of `evals` has gone this many
            rounds without improving.
        checkpoint: A folder or URL for checkpoints, which a later run can resume from.
        storage: The Block with the credentials for `checkpoint` and `model`.
        resume: Whether to resume from the checkpoints in the folder, or to replace them.
        checkpoint_seconds: The time between checkpoints.
        checkpoint_rounds: Make one every so many rounds as well.
        workers: The most GPU workers to take. By default all.
        min_workers: The fewest GPU workers to start or to resume with.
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
    datasets, sets = distinct_datasets(matrix, evals or {"train": matrix})
    # Taken before any re-encoding, which gives the partitions new keys in each attempt.
    keys = sorted(future.key for future in datasets[0].futures)
    base, inherited = None, {}
    if model is not None:
        base, inherited, datasets[0] = inherit(model, storage, datasets[0], context)
    train = datasets[0]
    chosen, inferred = with_objective(
        inherited | dict(params or {}), train.metadata, train.statistics, objective is not None
    )
    check_parameters(chosen)
    constrained = with_positions(chosen, train.metadata.features)
    stops_early = early_stopping_rounds or any(
        isinstance(c, EarlyStopping) for c in hooks.callbacks
    )
    if stops_early and drops_trees(chosen):
        raise HeteroError(
            "Early stopping needs the model of the best round, but with dropout (rate_drop or "
            "one_drop) each later round changes the weights of its trees. Train without early "
            "stopping, find the best round in `model.history`, and train that many rounds."
        )
    if (workers, min_workers) != (1, 1) and (setting := needs_one_worker(chosen)):
        log_notice(f"Training uses one worker, as XGBoost cannot distribute {setting}.")
        workers = min_workers = 1
    datasets = align_sets(datasets, sets, chosen, context)
    if not is_binned(chosen):
        for each in datasets:
            check_in_memory(each, "This booster or tree method")
    if inferred:
        log_notice(inferred)

    folder = None if checkpoint is None else Folder(checkpoint, storage)
    encoding = repr([getattr(train.metadata, name) for name in ENCODING if name != "label"])
    origin = {
        "data": [sets, [each.fingerprint(context) for each in datasets] if folder else None],
        "features": _digest(encoding.encode()),
        "parameters": {k: v for k, v in chosen.items() if k not in MACHINE_PARAMETERS},
        "code": _code_digest(hooks, folder, context),
        "starting model": base and _digest(base.save_raw("ubj")),
    }
    first = base and Checkpoint(base, {}, origin, inherited=base.num_boosted_rounds())
    config = TrainConfig(
        params=constrained,
        rounds=rounds,
        feature_names=booster_names(train.metadata.features),
        feature_types=feature_types(train.metadata),
        sets=sets,
        early_stopping_rounds=early_stopping_rounds,
        maximize=maximize,
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_rounds=checkpoint_rounds,
        origin=origin,
        annotation=context.annotation,
        checkpoint_key=tokenize(keys, origin, rounds),
        bins_key=tokenize(keys, origin["features"], max_bin_of(chosen)),
        hooks=hooks.pickled(),
        start=first.to_bytes() if first else None,
        # Inherited trees split between this matrix's bins, so binned rows would get inexact scores.
        bin_validation_sets=is_binned(chosen) and not (first and first.inherited),
    )
    checkpoints = CheckpointManager(config, folder, context)
    if not resume:
        checkpoints.discard_earlier()
    final, inputs = _train_with_recovery(
        config, datasets, checkpoints, workers, min_workers, context
    )

    if early_stopping_rounds:
        best, score = histories.best_round(final.history, maximize)
        final.booster.set_attr(best_iteration=str(final.inherited + best), best_score=str(score))
    # With a function as its only objective, the model's raw scores may be on any scale.
    is_raw = objective is not None and "objective" not in chosen
    diagnostics = {} if is_raw else diagnose(final.booster, config, datasets, inputs, context)
    metadata = replace(
        train.metadata, parameters=chosen, device=final.device, diagnostics=diagnostics
    )
    store_encoding(final.booster, metadata)
    return Model(final.booster, final.history, metadata)


def _train_with_recovery(
    config: TrainConfig,
    datasets: list[Dataset],
    checkpoints: CheckpointManager,
    max_workers: int | None,
    min_workers: int,
    context: PlacementContext,
) -> tuple[Checkpoint, Inputs]:
    """Return the final checkpoint, and where the rows were if any round was left to train.

    If a worker is lost, resume from the latest checkpoint.
    """
    attempt = 0
    while True:
        attempt += 1
        if start := checkpoints.latest():
            log_notice(f"Training resumes from the checkpoint at round {start.rounds}.")
            patience = config.early_stopping_rounds
            stalled = histories.has_stalled(start.history, patience, config.maximize)
            if stalled or start.ended or start.rounds == config.rounds:
                checkpoints.finish(None)
                return start, {}
        try:
            with (
                lease_workers(context, max_workers, min_workers) as workers,
                ProgressReporter(context, "Training", config.rounds, is_training=True) as progress,
            ):
                group = WorkerGroup.discover(context, "training", workers)
                current = replace(
                    config,
                    params=config.params | {"device": choose_device(config.params, group.has_gpus)},
                    start=start.to_bytes() if start else config.start,
                    bin_edges=_bin_edges(config, start, context),
                )
                raw, inputs = run_attempt(current, datasets, group, progress, checkpoints)
        except WorkerLost as lost:
            if attempt == _ATTEMPTS:
                raise HeteroError(
                    f"{lost} That has happened {_ATTEMPTS} times, so training is given up. "
                    + lost.remedy
                ) from None
            warn(f"{lost} Training resumes on the workers that are there (attempt {attempt + 1}).")
        else:
            checkpoints.finish(raw)
            return Checkpoint.from_bytes(raw), inputs


def _bin_edges(
    config: TrainConfig, start: Checkpoint | None, context: PlacementContext
) -> BinEdges | None:
    """Return the checkpoint's edges, or else the matrix's, if a training has found them before."""
    if not is_binned(config.params):
        return None
    if start and start.bin_edges:
        return start.bin_edges
    if start:
        log_notice("That checkpoint has no bin edges, so the scores may shift a little from here.")
    text = context.ask(RunStore.keep_first, config.bins_key, None)
    return BinEdges.from_text(text.decode()) if text else None


def _code_digest(hooks: Hooks, folder: Folder | None, context: PlacementContext) -> str:
    """Return a digest of the user's code. If it has none, one that only this task run shares."""
    try:
        return hooks.fingerprint()
    except UnknownCode as reason:
        if folder:
            warn(
                f"No later run can resume from the checkpoints in {folder}, as it could not tell "
                f"whether the objective, metric and callbacks are the same: {reason}."
            )
        return f"{context.annotation.task}-{_digest(hooks.pickled())}"


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        optional = count is None and name not in ("rounds", "min_workers")
        if not optional and not (isinstance(count, Integral) and count >= 1):
            raise HeteroError(f"{name} must be a whole number of at least 1, not {count!r}.")


def _digest(raw: bytes | bytearray) -> str:
    return hashlib.sha256(raw).hexdigest()[:16]
