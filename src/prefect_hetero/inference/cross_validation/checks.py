"""Refuses a cross-validation that could not be right, as early as that can be known. No I/O."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import xgboost

from prefect_hetero.data.columns import find, listed
from prefect_hetero.dataset.classes import MAX_CLASSES
from prefect_hetero.dataset.folds import Folds
from prefect_hetero.dataset.partitions import Statistics
from prefect_hetero.errors import HeteroError
from prefect_hetero.inference.evaluation import Metric, choose_metrics, name_metrics
from prefect_hetero.inference.metrics import AREAS, Warn, parse_ndcg
from prefect_hetero.inference.user_metrics import checked_signature
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model
from prefect_hetero.training.xgboost.parameters import check_parameters

# How many rows are held out in each fold, by the fold's number and the rows' class.
Counts = Mapping[tuple[int, int], int]


def check_whole(name: str, value: object, least: float = -math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least:
        return int(value)
    need = "a whole number" + f" of at least {least}" * math.isfinite(least)
    raise HeteroError(f"`{name}` must be {need}, not {value!r:.60}.")


def choose_folds(
    columns: Collection[Hashable],
    label: Hashable,
    count: object,
    seed: object,
    group: object,
    time: object,
    stratify: object,
) -> Folds:
    """Check the arguments that say how the rows are divided, and find their columns."""
    if not isinstance(stratify, bool | np.bool_ | None):
        raise HeteroError(
            f"`stratify` must be True or False, not {stratify!r:.60}. The classes are the label's."
        )
    roles = {"group": group, "time": time, "stratify": stratify or None}
    if len(given := [role for role, value in roles.items() if value is not None]) > 1:
        raise HeteroError(
            "`cross_validate` takes only one of `group`, `time` and `stratify`, but was given "
            f"`{'` and `'.join(given)}`. Each decides alone which fold a row is in, so leave all "
            "but one out."
        )
    found = {}
    for role in {"group", "time"}.intersection(given):
        if isinstance(name := roles[role], bool | list | set | dict):
            raise HeteroError(
                f"`{role}` must be the name of one column, not {name!r:.60}. To use several "
                "columns, combine them into one first."
            )
        (found[role],) = find([name], columns, role)
        if str(name) == str(label):
            raise HeteroError(f"The column {label!r} cannot be both the label and the {role}.")
    count, seed = check_whole("folds", count, 2), check_whole("seed", seed)
    return Folds(count, seed, found.get("group"), found.get("time"), bool(stratify))


def check_params(params: object, folds: Folds) -> dict[str, Any]:
    if not isinstance(params, Mapping | None):
        raise HeteroError(f"`params` must be a dict, but is a {type(params).__name__}.")
    params = dict(params or {})
    if "early_stopping_rounds" in params:
        raise HeteroError(
            "`cross_validate` has no early stopping, as the held-out rows would then choose the "
            "model that they score. Remove early_stopping_rounds, and give `rounds`."
        )
    check_parameters(params)
    if is_ranking(params) and folds.group is None:
        raise HeteroError(
            f"{params['objective']} needs to know each row's query. Give its column as `group`."
        )
    return params


def is_ranking(params: Mapping[str, Any]) -> bool:
    return str(params.get("objective")).startswith("rank:")


def check_metrics(
    given: object, params: Mapping[str, Any], folds: Folds, is_weighted: bool
) -> dict[str, Metric] | None:
    """Key the metrics by name, with the checks that need no rows. None is for the default ones."""
    chosen = None if given is None else name_metrics(given)
    if chosen == {}:
        raise HeteroError("`metrics` is empty. Name at least one, or leave it out.")
    for key, metric in (chosen or {}).items():
        if callable(metric):
            checked_signature(key, metric, is_weighted)
    if has_ndcg(chosen) and folds.group is None:
        raise HeteroError("NDCG needs to know each row's query. Give its column as `group`.")
    if "objective" in params:
        is_multi = str(params["objective"]).startswith("multi:")
        choose_metrics(untrained_model({"num_class": 2, **params} if is_multi else params), chosen)
    return chosen


def has_ndcg(chosen: Mapping[str, Metric] | None) -> bool:
    return any(isinstance(each, str) and parse_ndcg(each) for each in (chosen or {}).values())


def untrained_model(params: Mapping[str, Any], metadata: ModelMetadata | None = None) -> Model:
    """Return a model with no trees, which says what can be measured of the trained ones."""
    trial = {name: value for name, value in params.items() if not name.endswith("_constraints")}
    sample = xgboost.DMatrix(np.zeros((1, 1)), np.zeros(1))
    booster = xgboost.Booster(trial | {"device": "cpu", "verbosity": 0}, [sample])
    return Model(booster, None, metadata)


def has_classes(metadata: ModelMetadata, statistics: Statistics) -> bool:
    """Return whether the packed labels are the numbers of classes."""
    return bool(metadata.classes) or statistics.labels is not None


def check_stratifiable(metadata: ModelMetadata, statistics: Statistics) -> None:
    if not has_classes(metadata, statistics):
        raise HeteroError(
            f"`stratify` needs a label of text, categories or whole numbers from 0 to "
            f"{MAX_CLASSES - 1:,}, but {metadata.label!r} holds other numbers, from "
            f"{statistics.min_label:g} to {statistics.max_label:g}. If those are classes, convert "
            "the column with `astype('category')`. Otherwise leave `stratify` out."
        )


def held_out_sizes(counts: Counts, folds: Folds) -> list[int]:
    sizes: Counter[int] = Counter()
    for (fold, _), rows in counts.items():
        sizes[fold] += rows
    return [sizes[number] for number in range(folds.count)]


def check_classes(
    counts: Counts, folds: Folds, classes: Sequence[Any], names: Collection[str], warn: Warn
) -> None:
    """Raise if a fold has too few classes to be trained or scored. Warn if it lacks any other."""
    occurring = {code for _, code in counts}
    remedy = (
        "Use fewer folds, or more rows of the rare class."
        if folds.stratify or folds.group is not None or folds.time is not None
        else "Use stratify=True, or fewer folds."
    )
    lacking: dict[str, set[int]] = {"training": set(), "held-out": set()}
    for number in range(folds.count):
        trained = {code for fold, code in counts if folds.trains_on(number, fold)}
        held_out = {code for fold, code in counts if fold == number}
        if len(trained) == 1:
            raise HeteroError(
                f"The training rows of fold {number} are all of the class "
                f"{classes[min(trained)]!r}, so there is nothing to learn. {remedy}"
            )
        if len(held_out) == 1 and (areas := [name for name in names if name in AREAS]):
            raise HeteroError(
                f"The metric {areas[0]!r} needs rows of two classes, but the held-out rows of fold "
                f"{number} are all of the class {classes[min(held_out)]!r}. {remedy} Or choose "
                "other `metrics`."
            )
        lacking["training"] |= occurring - trained
        lacking["held-out"] |= occurring - held_out
    for side, codes in lacking.items():
        effect = "cannot predict" if side == "training" else "is not scored on"
        if codes:
            warn(
                f"The class {listed(classes[code] for code in sorted(codes))} is missing from the "
                f"{side} rows of a fold, whose model {effect} it. {remedy}"
            )
