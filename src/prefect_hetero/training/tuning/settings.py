"""The settings of a search, and the metric that it follows. Needs no Optuna, and does no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import xgboost

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.history import is_maximized
from prefect_hetero.training.tuning.result import Direction
from prefect_hetero.training.xgboost.failures import first_line


@dataclass(frozen=True)
class SearchSettings:
    """The plain arguments of `tune_xgboost`, which are checked on creation."""

    trials: int = 50
    rounds: int = 100
    early_stopping_rounds: int | None = None
    prune: bool = True
    timeout_seconds: float | None = None
    workers_per_trial: int = 1
    seed: int = 0
    maximize: bool | None = None

    def __post_init__(self) -> None:
        least = {"trials": 0, "rounds": 1, "workers_per_trial": 1, "seed": 0}
        least |= {} if self.early_stopping_rounds is None else {"early_stopping_rounds": 1}
        for name, low in least.items():
            given = getattr(self, name)
            if isinstance(given, bool) or not (isinstance(given, Integral) and int(given) >= low):
                raise HeteroError(
                    f"{name} must be a whole number of at least {low}, not {given!r}."
                )
        timeout = self.timeout_seconds
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise HeteroError(f"timeout_seconds must be above 0, or None, not {timeout!r}.")
        if self.prune not in (True, False):
            raise HeteroError(f"prune must be True or False, not {self.prune!r}.")
        if self.maximize not in (True, False, None):
            raise HeteroError(f"maximize must be True, False or None, not {self.maximize!r}.")

    def direction(self, metric: str) -> Direction:
        return "maximize" if is_maximized(metric, self.maximize) else "minimize"


def last_metric(params: Mapping[str, Any]) -> str:
    """Return the metric that XGBoost reports last with these parameters.

    >>> last_metric({"objective": "binary:logistic"}), last_metric({"eval_metric": ["mae", "auc"]})
    ('logloss', 'auc')
    """
    if given := dict.fromkeys(map(str, np.ravel(params.get("eval_metric", ())))):
        return list(given)[-1]
    sample = xgboost.DMatrix(np.zeros((1, 1)), np.ones(1))
    usable = {k: v for k, v in params.items() if not k.endswith("_constraints")}
    try:
        report = xgboost.Booster(usable | {"device": "cpu"}, [sample]).eval(sample, "set")
    except ValueError as error:
        raise HeteroError(f"XGBoost refuses these parameters: {first_line(error)}") from None
    if "\tset-" not in report:
        raise HeteroError("A search needs a metric. Give `eval_metric` in `params`.")
    return report.rpartition("\tset-")[2].rpartition(":")[0]
