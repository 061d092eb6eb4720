"""Checks XGBoost's parameters before any data moves, and fills in the objective."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xgboost

from prefect_hetero.data.columns import listed
from prefect_hetero.dataset.partitions import Facts
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.utils.text import did_you_mean

_INSTEAD = {
    "n_estimators": "rounds",
    "num_boost_round": "rounds",
    "num_round": "rounds",
    "rounds": "rounds",
    "early_stopping_rounds": "early_stopping_rounds",
    "callbacks": "callbacks",
    "maximize": "maximize",
}
# A label of 0, 1, 2, ... with more values than this is more likely a count than a class.
_MOST_INFERRED_CLASSES = 20
# What XGBoost accepts, though the configuration that it reports may not show it.
_ALSO_KNOWN = {
    *("eval_metric", "verbosity", "use_rmm", "use_cuda_async_pool", "silent"),
    *("scale_pos_weight", "num_class", "max_delta_step", "huber_slope", "tweedie_variance_power"),
}


def check_parameters(params: Mapping[str, Any]) -> None:
    """Raise for a name that XGBoost would only warn about, or a value that it would refuse."""
    for name in params.keys() & _INSTEAD.keys():
        raise HeteroError(
            f"{name!r} is not a parameter of XGBoost's booster. Give it as `{_INSTEAD[name]}`."
        )
    for name, argument in (("objective", "objective"), ("eval_metric", "metric")):
        if callable(params.get(name)):
            raise HeteroError(
                f"The parameter {name!r} takes a name. Give a function as `{argument}`."
            )
    trial = {**params, "device": "cpu", "verbosity": 0, "validate_parameters": False}
    if str(params.get("objective")).startswith("multi:"):
        trial.setdefault("num_class", 2)
    # These are checked against the features, which this trial does not have.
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
            "train with the parameter device='cpu' and with workers=1."
        )
    return "cuda"


def outputs_of(params: Mapping[str, Any]) -> int:
    """Return how many scores a row has: one for each class, or for each quantile."""
    return max(int(params.get("num_class", 1)), int(np.size(params.get("quantile_alpha", 0))))


def with_objective(
    params: Mapping[str, Any], recipe: ModelMetadata, facts: Facts, custom: bool = False
) -> tuple[dict[str, Any], str | None]:
    """Complete the parameters from the label's values. Also say what was inferred, and why.

    With a `custom` objective, numbers are not taken for classes: predictions stay raw scores.

    >>> with_objective({}, ModelMetadata(classes=["a", "b", "c"]), Facts())[0]
    {'objective': 'multi:softprob', 'num_class': 3}
    """
    params, note = dict(params), None
    labels = frozenset(range(len(recipe.classes))) if recipe.classes else facts.labels
    if "objective" not in params and (not custom or recipe.classes or "num_class" in params):
        params["objective"], reason = _infer(params, recipe, labels)
        note = f"No objective was given. Using {params['objective']}, as {reason}."
    if str(params.get("objective")).startswith("multi:") and "num_class" not in params:
        if not labels:
            raise HeteroError(
                f"{params['objective']} needs a label of 0, 1, 2 and so on, or of text, but "
                f"{recipe.label!r} holds other numbers, from {facts.least:g} to {facts.most:g}. "
                "If those are classes, convert the column with `astype('category')`."
            )
        params["num_class"] = max(max(labels) + 1, 2)
    return params, note


def check_fit(params: Mapping[str, Any], recipe: ModelMetadata, facts: Facts, which: str) -> None:
    """Raise if a set's label, group or base margin does not suit the objective."""
    objective, label = str(params.get("objective")), f"the label {recipe.label!r} of {which}"
    is_multi, is_binary = objective.startswith("multi:"), objective.startswith("binary:")
    count = int(params["num_class"]) if is_multi else 2
    if objective.startswith("rank:") and not recipe.group:
        raise HeteroError(
            f"{objective} needs to know each row's query. Give its column to `make_dmatrix` as "
            f"`group`, for {which}."
        )
    if recipe.classes:
        if not (is_multi or is_binary) or len(recipe.classes) != count:
            fitting = "binary:logistic" if len(recipe.classes) == 2 else "multi:softprob"
            raise HeteroError(
                f"{objective}{f' with num_class={count}' * is_multi} does not suit {label}, which "
                f"has {len(recipe.classes)} classes: {listed(recipe.classes)}. Use {fitting} and "
                "leave num_class out, or turn the label into numbers."
            )
    elif (is_multi or is_binary) and (
        facts.least < 0 or facts.most > count - 1 or (is_multi and not facts.whole)
    ):
        raise HeteroError(
            f"{objective} needs {'whole ' * is_multi}labels from 0 to {count - 1}, but {label} "
            f"runs from {facts.least:g} to {facts.most:g}. If those are classes, convert the "
            "column with `astype('category')`."
        )
    if is_multi and recipe.base_margin and len(recipe.base_margin) != count:
        raise HeteroError(
            f"{objective} needs a base margin for each of its {count} classes, but {which} has "
            f"{len(recipe.base_margin)}. Give `base_margin` a list of columns."
        )


def _infer(
    params: Mapping[str, Any], recipe: ModelMetadata, labels: frozenset[int] | None
) -> tuple[str, str]:
    if "num_class" in params:
        return "multi:softprob", "num_class is given"
    if recipe.classes:
        objective = "binary:logistic" if len(recipe.classes) <= 2 else "multi:softprob"
        return objective, f"the label has the classes {listed(recipe.classes)}"
    if recipe.group:
        return "rank:ndcg", "the rows are grouped into queries"
    if labels and labels <= {0, 1}:
        return "binary:logistic", "the label holds only 0 and 1"
    if labels and labels == set(range(len(labels))) and len(labels) <= _MOST_INFERRED_CLASSES:
        return "multi:softprob", f"the label holds only 0 to {max(labels)}"
    return "reg:squarederror", "the label is not a small set of classes 0, 1, ..."


def first_line(error: BaseException) -> str:
    """Return XGBoost's message, without its clock, source position and C++ stack."""
    message = str(error).partition("Stack trace:")[0].strip()
    lines = re.sub(r"\[[\d:]+\] \S+:\d+: *|(- )?\[\S+:\d+\|[\d:]+\]: *", "", message).splitlines()
    lines = [line.strip() for line in lines if line.strip()]
    return " ".join(line for line in lines[:2] if "candidate" not in line)


def _setting_names(config: Any) -> Iterator[str]:
    for name, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, dict | list):
            yield from _setting_names(value)
        if isinstance(name, str) and not isinstance(value, dict):
            yield name
