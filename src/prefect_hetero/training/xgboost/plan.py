"""Checks a training's settings against its data, and makes a `Model` of its result."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import xgboost
from dask.base import tokenize
from prefect.blocks.core import Block
from xgboost.callback import EarlyStopping

from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models.booster_files import store_encoding
from prefect_hetero.models.columns import booster_names
from prefect_hetero.models.files import Folder
from prefect_hetero.models.metadata import ENCODING, ModelMetadata
from prefect_hetero.models.model import Model
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.xgboost.attempt import Inputs
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import Hooks, TrainConfig
from prefect_hetero.training.xgboost.constraints import with_positions
from prefect_hetero.training.xgboost.fingerprint import UnknownCode
from prefect_hetero.training.xgboost.inputs import align_sets, inherit
from prefect_hetero.training.xgboost.matrix import check_in_memory, feature_types
from prefect_hetero.training.xgboost.parameters import (
    MACHINE_PARAMETERS,
    check_parameters,
    drops_trees,
    is_binned,
    max_bin_of,
    with_objective,
)
from prefect_hetero.training.xgboost.summary import diagnose


@dataclass(frozen=True)
class TrainingPlan:
    """A training that is ready to run.

    Attributes:
        datasets: All in one encoding, with the training set first.
        metadata: That of the model, as far as it is known beforehand.
        is_raw: Whether a function is the only objective, so that scores may be on any scale.
    """

    config: TrainConfig
    datasets: list[Dataset]
    metadata: ModelMetadata
    is_raw: bool = False


def plan_training(
    datasets: Sequence[Dataset],
    sets: dict[str, int],
    params: Mapping[str, Any] | None,
    rounds: int,
    context: PlacementContext,
    *,
    early_stopping_rounds: int | None = None,
    maximize: bool | None = None,
    hooks: Hooks | None = None,
    model: Model | xgboost.Booster | str | os.PathLike[str] | None = None,
    storage: Block | str | None = None,
    folder: Folder | None = None,
    checkpoint_seconds: float = math.inf,
    checkpoint_rounds: int | None = None,
    once: bool = True,
) -> TrainingPlan:
    """Check the parameters, and bring the datasets to one encoding unless they have one.

    Args:
        sets: The name of each set to evaluate, and its index in `datasets`.
        folder: Where checkpoints are kept, if anywhere.
        once: Whether to leave out what the run has logged before.
    """
    datasets, hooks = list(datasets), hooks or Hooks()
    # Taken before any re-encoding, which gives the partitions new keys in each attempt.
    keys = sorted(future.key for future in datasets[0].futures)
    base = None
    inherited: dict[str, Any] = {}
    if model is not None:
        base, inherited, datasets[0] = inherit(model, storage, datasets[0], context)
    train = datasets[0]
    chosen, inferred = with_objective(
        inherited | dict(params or {}),
        train.metadata,
        train.statistics,
        hooks.objective is not None,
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
    datasets = align_sets(datasets, sets, chosen, context, once)
    if not is_binned(chosen):
        for each in datasets:
            check_in_memory(each, "This booster or tree method")
    if inferred:
        log_notice(inferred, once=once)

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
    is_raw = hooks.objective is not None and "objective" not in chosen
    return TrainingPlan(config, datasets, replace(train.metadata, parameters=chosen), is_raw)


def as_trained_model(
    plan: TrainingPlan, final: Checkpoint, context: PlacementContext, inputs: Inputs | None = None
) -> Model:
    """Return a finished training's model. `inputs` are the partitions that its ranks had."""
    config, booster = plan.config, final.booster
    if config.early_stopping_rounds:
        best, score = histories.best_round(final.history, config.maximize)
        booster.set_attr(best_iteration=str(final.inherited + best), best_score=str(score))
    diagnostics = (
        {} if plan.is_raw else diagnose(booster, config, plan.datasets, inputs or {}, context)
    )
    metadata = replace(plan.metadata, device=final.device, diagnostics=diagnostics)
    store_encoding(booster, metadata)
    return Model(booster, final.history, metadata)


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        optional = count is None and name not in ("rounds", "min_workers")
        if not optional and not (isinstance(count, Integral) and count >= 1):
            raise HeteroError(f"{name} must be a whole number of at least 1, not {count!r}.")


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


def _digest(raw: bytes | bytearray) -> str:
    return hashlib.sha256(raw).hexdigest()[:16]
