"""Checks XGBoost's parameters before any data moves, and fills in the objective."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xgboost

from prefect_hetero.data.columns import listed
from prefect_hetero.dataset.partitions import Statistics
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.training.xgboost.failures import first_line
from prefect_hetero.utils.text import did_you_mean

_TASK_ARGUMENTS = {
    "n_estimators": "rounds",
    "num_boost_round": "rounds",
    "num_round": "rounds",
    "rounds": "rounds",
    "early_stopping_rounds": "early_stopping_rounds",
    "callbacks": "callbacks",
    "maximize": "maximize",
}
# A label of 0, 1, 2, ... with more values than this is more likely a count than a class.
_MAX_INFERRED_CLASSES = 20
_NEED_LABEL_BOUNDS = {"survival:aft", "aft-nloglik", "interval-regression-accuracy"}
# What XGBoost accepts, though the configuration that it reports may not show it.
_ALSO_KNOWN = {
    *("eval_metric", "verbosity", "use_rmm", "use_cuda_async_pool", "silent"),
    *("scale_pos_weight", "num_class", "max_delta_step", "huber_slope", "tweedie_variance_power"),
}
# These say how a model is computed, not what it is, so they may differ when training resumes.
MACHINE_PARAMETERS = ("device", "nthread", "n_jobs", "verbosity")


def check_parameters(params: Mapping[str, Any]) -> None:
    """Raise for a name that XGBoost would only warn about, or a value that it would refuse."""
    for name in params.keys() & _TASK_ARGUMENTS.keys():
        raise HeteroError(
            f"{name!r} is not a parameter of XGBoost's booster. "
            f"Give it as `{_TASK_ARGUMENTS[name]}`."
        )
    for name, argument in (("objective", "objective"), ("eval_metric", "metric")):
        if callable(params.get(name)):
            raise HeteroError(
                f"The parameter {name!r} takes a name. Give a function as `{argument}`."
            )
    metrics = np.ravel(params.get("eval_metric", ()))
    for name in _NEED_LABEL_BOUNDS.intersection(map(str, [params.get("objective"), *metrics])):
        raise HeteroError(
            f"{name} needs a lower and an upper bound of each label, but `make_dmatrix` takes one "
            "label. Use survival:cox, with a negative time for a censored row, or call "
            "`xgboost.dask.train` in a `gpu` task of your own."
        )
    trial = {**params, "device": "cpu", "verbosity": 0, "validate_parameters": False}
    if str(params.get("objective")).startswith("multi:"):
        trial.setdefault("num_class", 2)
    # `constraints.py` checks these against the features, which this trial does not have.
    trial.pop("monotone_constraints", None)
    trial.pop("interaction_constraints", None)
    sample = xgboost.DMatrix(np.zeros((1, 1)), np.zeros(1))
    try:
        booster = xgboost.Booster(trial, [sample])
        known = set(_setting_names(json.loads(booster.save_config()))) | _ALSO_KNOWN
    except (ValueError, TypeError) as error:
        raise HeteroError(f"XGBoost refuses these parameters: {first_line(error)}") from None
    for name in params:
        if name not in known:
            raise HeteroError(
                f"XGBoost has no parameter {name!r} for this booster and objective. "
                + (did_you_mean(name, known) or "Remove it.")
            )


def choose_device(params: Mapping[str, Any], has_gpus: bool) -> str:
    if not has_gpus or params.get("device") == "cpu":
        return "cpu"
    if params.get("tree_method") == "exact":
        raise HeteroError(
            "On a GPU, tree_method must be 'hist' or 'approx', but it is 'exact'. Change it, or "
            "train with the parameter device='cpu'."
        )
    return "cuda"


def is_binned(params: Mapping[str, Any]) -> bool:
    """Return whether these parameters can train on a quantile matrix."""
    methods = ("approx", "exact")
    return params.get("booster") != "gblinear" and params.get("tree_method") not in methods


def max_bin_of(params: Mapping[str, Any]) -> int:
    return int(params.get("max_bin", 256))


def drops_trees(params: Mapping[str, Any]) -> bool:
    """Return whether a round can change the weights of earlier trees, as DART's dropout does."""
    drops = float(params.get("rate_drop", 0)) or str(params.get("one_drop")) in (
        "1",
        "True",
        "true",
    )
    return bool(drops) and float(params.get("skip_drop", 0)) < 1


def needs_one_worker(params: Mapping[str, Any]) -> str | None:
    """Return the setting that XGBoost can compute only with all the rows in one process, if any.

    >>> needs_one_worker({"eval_metric": ["auc", "ams@0.15"]})
    'ams@0.15'
    """
    given = [
        params.get("objective"),
        params.get("tree_method"),
        *np.ravel(params.get("eval_metric", ())),
    ]
    alone = ("survival:cox", "exact", "cox-nloglik", "ams@")
    return next((str(each) for each in given if str(each).startswith(alone)), None)


def outputs_of(params: Mapping[str, Any]) -> int:
    """Return how many scores a row has: one for each class, or for each quantile."""
    return max(int(params.get("num_class", 1)), int(np.size(params.get("quantile_alpha", 0))))


def with_objective(
    params: Mapping[str, Any], metadata: ModelMetadata, statistics: Statistics, custom: bool = False
) -> tuple[dict[str, Any], str | None]:
    """Complete the parameters from the label's values. Also return a note of what was inferred.

    With a `custom` objective, numbers are not taken for classes: predictions stay raw scores.

    >>> with_objective({}, ModelMetadata(classes=["a", "b", "c"]), Statistics())[0]
    {'objective': 'multi:softprob', 'num_class': 3}
    """
    params, note = dict(params), None
    labels = frozenset(range(len(metadata.classes))) if metadata.classes else statistics.labels
    if "objective" not in params and (not custom or metadata.classes or "num_class" in params):
        params["objective"], reason = _infer(params, metadata, labels)
        note = f"No objective was given. Using {params['objective']}, as {reason}."
    if str(params.get("objective")).startswith("multi:") and "num_class" not in params:
        if not labels:
            raise HeteroError(
                f"{params['objective']} needs a label of 0, 1, 2 and so on, or of text, but "
                f"{metadata.label!r} holds other numbers, from {statistics.min_label:g} to "
                f"{statistics.max_label:g}. "
                "If those are classes, convert the column with `astype('category')`."
            )
        params["num_class"] = max(max(labels) + 1, 2)
    return params, note


def check_fit(
    params: Mapping[str, Any], metadata: ModelMetadata, statistics: Statistics, set_name: str
) -> None:
    """Raise if a set's label, group or base margin does not suit the objective."""
    objective, label = str(params.get("objective")), f"the label {metadata.label!r} of {set_name}"
    is_multi, is_binary = objective.startswith("multi:"), objective.startswith("binary:")
    count = int(params["num_class"]) if is_multi else 2
    if objective.startswith("rank:") and not metadata.group:
        raise HeteroError(
            f"{objective} needs to know each row's query. Give its column to `make_dmatrix` as "
            f"`group`, for {set_name}."
        )
    if metadata.classes:
        if not (is_multi or is_binary) or len(metadata.classes) != count:
            fitting = "binary:logistic" if len(metadata.classes) == 2 else "multi:softprob"
            raise HeteroError(
                f"{objective}{f' with num_class={count}' * is_multi} does not suit {label}, which "
                f"has {len(metadata.classes)} classes: {listed(metadata.classes)}. "
                f"Use {fitting} and leave num_class out, or turn the label into numbers."
            )
    elif (is_multi or is_binary) and (
        statistics.min_label < 0
        or statistics.max_label > count - 1
        or (is_multi and not statistics.integer_labels)
    ):
        raise HeteroError(
            f"{objective} needs {'whole ' * is_multi}labels from 0 to {count - 1}, but {label} "
            f"runs from {statistics.min_label:g} to {statistics.max_label:g}. If those are "
            "classes, convert the column with `astype('category')`."
        )
    if is_multi and metadata.base_margin and len(metadata.base_margin) != count:
        raise HeteroError(
            f"{objective} needs a base margin for each of its {count} classes, but {set_name} has "
            f"{len(metadata.base_margin)}. Give `base_margin` a list of columns."
        )


def _infer(
    params: Mapping[str, Any], metadata: ModelMetadata, labels: frozenset[int] | None
) -> tuple[str, str]:
    if "num_class" in params:
        return "multi:softprob", "num_class is given"
    if metadata.classes:
        objective = "binary:logistic" if len(metadata.classes) <= 2 else "multi:softprob"
        return objective, f"the label has the classes {listed(metadata.classes)}"
    if metadata.group:
        return "rank:ndcg", "the rows are grouped into queries"
    if labels and labels <= {0, 1}:
        return "binary:logistic", "the label holds only 0 and 1"
    if labels and labels == set(range(len(labels))) and len(labels) <= _MAX_INFERRED_CLASSES:
        return "multi:softprob", f"the label holds only 0 to {max(labels)}"
    return "reg:squarederror", "the label is not a small set of classes 0, 1, ..."


def _setting_names(config: Any) -> Iterator[str]:
    for name, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, dict | list):
            yield from _setting_names(value)
        if isinstance(name, str) and not isinstance(value, dict):
            yield name
