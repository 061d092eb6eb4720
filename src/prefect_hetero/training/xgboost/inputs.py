"""Brings the matrices of a training, and the model that it continues, to one encoding."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xgboost
from dask.typing import Key
from prefect.blocks.core import Block

from prefect_hetero.data.columns import listed
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import booster_files, boosters, categories
from prefect_hetero.models.columns import booster_names
from prefect_hetero.models.loading import as_model
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.xgboost.matrix import HeteroDMatrix
from prefect_hetero.training.xgboost.parameters import (
    MACHINE_PARAMETERS,
    check_fit,
)


def distinct_datasets(matrix: object, evals: object) -> tuple[list[Dataset], dict[str, int]]:
    """Return the distinct datasets, with the training set first, and the index of each set."""
    if not isinstance(evals, Mapping):
        raise HeteroError('`evals` must map names to matrices, as in {"valid": matrix}.')
    distinct: dict[Key, Dataset] = {}
    indexes = []
    for each in [matrix, *evals.values()]:
        if not isinstance(each, HeteroDMatrix):
            raise HeteroError(
                f"Training needs matrices from `make_dmatrix`, but was given a "
                f"{type(each).__name__}. Pass the frame through `make_dmatrix` first."
            )
        distinct.setdefault(key := each.dataset.futures[0].key, each.dataset)
        indexes.append(list(distinct).index(key))
    return list(distinct.values()), dict(zip(map(str, evals), indexes[1:], strict=True))


def inherit(
    given: Model | xgboost.Booster | str | os.PathLike[str],
    storage: Block | str | None,
    train: Dataset,
    context: PlacementContext,
) -> tuple[xgboost.Booster, dict[str, Any], Dataset]:
    """Return the booster to add rounds to, its parameters, and the dataset in its encoding."""
    model = internals_of(as_model(given, storage, "train_xgboost"))
    if not isinstance(model.engine, boosters.XGBoostEngine):
        raise HeteroError(f"XGBoost cannot add rounds to a {model.engine.kind} model.")
    encoding = continued_encoding(model.metadata, train.metadata)
    train = train.encoded_as(encoding, context, "the training set", "the model")
    booster = model.engine.best()
    booster_files.drop_categories(booster)
    booster.feature_names = booster_names(train.metadata.features)
    params = {k: v for k, v in model.metadata.parameters.items() if k not in MACHINE_PARAMETERS}
    # The booster has its own starting score, which a parameter would overwrite.
    params.pop("base_score", None)
    return booster, params, train


def continued_encoding(model: ModelMetadata, data: ModelMetadata) -> ModelMetadata:
    """Return the encoding for more rounds: the model's, with new categories after its own.

    >>> old, new = (ModelMetadata(["c"], categories={"c": list(text)}) for text in ("bd", "ab"))
    >>> continued_encoding(old, new).categories
    {'c': ['b', 'd', 'a']}
    """
    features = model.features
    if model.by_position and len(features) == len(data.features):
        features = data.features
    if added := [name for name in data.features if name not in features]:
        raise HeteroError(
            f"A model continues with the features that it has, {listed(features)}, but the matrix "
            f"also has {listed(added)}. Give `features=model.features` to `make_dmatrix`."
        )
    if len(model.base_margin) != len(data.base_margin) and model.base_margin:
        raise HeteroError(
            f"The model was trained from the base margin {listed(model.base_margin)}, so more "
            "rounds need it too. Give `base_margin` to `make_dmatrix`."
        )
    coded = {
        name: levels + categories.absent(data.categories.get(name, []), levels)
        for name, levels in model.categories.items()
    }
    # A model from elsewhere knows neither its label nor its missing value.
    missing = model.missing if model.label else data.missing
    return replace(
        data, features=features, categories=coded, classes=model.classes, missing=missing
    )


def align_sets(
    datasets: list[Dataset],
    sets: dict[str, int],
    params: dict[str, Any],
    context: PlacementContext,
    once: bool,
) -> list[Dataset]:
    """Check that each dataset suits the objective, and encode the others as the training set."""
    train, metadata = datasets[0], datasets[0].metadata
    if len(metadata.classes) == 1:
        raise HeteroError(
            f"The label {metadata.label!r} is {metadata.classes[0]!r} in every row, so there is "
            "nothing to learn. Check the column, and any filter before this step."
        )
    check_fit(params, metadata, train.statistics, "the training set")
    if len(metadata.classes) == 2:
        _log_positive(train, params, once)
    names, aligned = {index: name for name, index in sets.items()}, [train]
    for index, other in enumerate(datasets[1:], 1):
        set_name = f"the set {names[index]!r}"
        for argument in ("group", "base_margin"):
            if bool(getattr(metadata, argument)) != bool(getattr(other.metadata, argument)):
                raise HeteroError(
                    f"Only one of the training set and {set_name} was made with `{argument}`. "
                    "Give it to both."
                )
        aligned.append(other := other.encoded_as(metadata, context, set_name, "the training set"))
        check_fit(params, other.metadata, other.statistics, set_name)
    return aligned


def _log_positive(train: Dataset, params: Mapping[str, Any], once: bool) -> None:
    negative, positive = train.metadata.classes
    text = f"The positive class of {train.metadata.label!r} is {positive!r}"
    if train.positive is not None:
        log_notice(f"{text}.", once=once)
    elif "scale_pos_weight" in params:
        warn(
            f"{text}, so scale_pos_weight applies to those rows. If it is meant for {negative!r}, "
            "give that as `positive`.",
            once,
        )
    else:
        log_notice(f"{text}. To choose {negative!r}, give that as `positive`.", once=once)
