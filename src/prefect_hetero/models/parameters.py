"""Checks XGBoost's parameters before any data moves, and fills in the objective."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xgboost

from prefect_hetero.errors import HeteroError

_INSTEAD = {
    "n_estimators": "rounds",
    "num_boost_round": "rounds",
    "num_round": "rounds",
    "rounds": "rounds",
    "early_stopping_rounds": "early_stopping_rounds",
}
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
            close = difflib.get_close_matches(str(name), known, n=1)
            raise HeteroError(
                f"XGBoost has no parameter {name!r} for this booster and objective. "
                + (f"Did you mean {close[0]!r}?" if close else "Remove it.")
            )


def with_objective(
    params: Mapping[str, Any], labels: frozenset[int] | None
) -> tuple[dict[str, Any], str | None]:
    """Complete the parameters from the label's values. Also say what was inferred, and why.

    >>> with_objective({}, frozenset({0, 1, 2}))[0]
    {'objective': 'multi:softprob', 'num_class': 3}
    """
    params, note = dict(params), None
    if "objective" not in params:
        if "num_class" in params:
            objective, reason = "multi:softprob", "num_class is given"
        elif labels and labels <= {0, 1}:
            objective, reason = "binary:logistic", "the label holds only 0 and 1"
        elif labels and labels == set(range(len(labels))):
            objective, reason = "multi:softprob", f"the label holds only 0 to {max(labels)}"
        else:
            objective, reason = "reg:squarederror", "the label is not a set of classes 0, 1, ..."
        params["objective"] = objective
        note = f"No objective was given. Using {objective}, as {reason}."
    if str(params["objective"]).startswith("multi:") and "num_class" not in params:
        if not labels:
            raise HeteroError(
                f"{params['objective']} needs labels 0, 1, 2 and so on. If they are such, "
                "give their number as the parameter num_class."
            )
        params["num_class"] = max(max(labels) + 1, 2)
    return params, note


def first_line(error: BaseException) -> str:
    """Return XGBoost's message, without its clock, source position and C++ stack."""
    message = str(error).partition("Stack trace:")[0].strip()
    lines = re.sub(r"^\[[\d:]+\] \S+:\d+: *", "", message).strip().splitlines()
    return " ".join(line.strip() for line in lines[:2] if "candidate" not in line)


def _setting_names(config: Any) -> Iterator[str]:
    for name, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, dict | list):
            yield from _setting_names(value)
        if isinstance(name, str) and not isinstance(value, dict):
            yield name
