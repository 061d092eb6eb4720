"""What a search gives back, and what it tells its listeners on the way. Needs no Optuna."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import pandas as pd

from prefect_hetero.models.history import History
from prefect_hetero.models.model import Model
from prefect_hetero.utils.notebook_html import Markup, bar, escaped, paragraph, side_by_side, table

# The names of Optuna's `TrialState`.
State = Literal["COMPLETE", "PRUNED", "FAIL"]
Direction = Literal["minimize", "maximize"]
# The columns of `trials` that are not parameters. `number` comes first, and the others last.
OWN_COLUMNS = ("number", "value", "state", "seconds", "rounds", "error")
_SHOWN_TRIALS = 10


@dataclass(frozen=True)
class FinishedTrial:
    """One trial that has ended.

    Attributes:
        number: Its place in the study, from 0. A continued study goes on counting.
        params: The tuned parameters only.
        value: Its score. A pruned trial has the score at which it was stopped, a failed one NaN.
        error: Why it failed, or "".
        history: Each metric's value per round. Empty for a trial of an earlier run.
        rounds: How many rounds were scored.
    """

    number: int
    params: dict[str, Any]
    value: float
    state: State
    seconds: float
    error: str = ""
    history: History = field(default_factory=dict, repr=False)
    rounds: int = 0


class SearchListener(Protocol):
    """Follows a search. Calls come from several threads, but never two at once."""

    def started(self, total: int, metric: str, direction: Direction) -> None:
        """This run will make up to `total` trials. `metric` reads like "valid auc"."""

    def trial_finished(self, trial: FinishedTrial) -> None:
        """A trial of this run has ended. No GPU should wait for it, so return soon."""

    def finished(self, trials: pd.DataFrame, importances: dict[str, float]) -> None:
        """The last trial has ended, even if all failed. Not called after an error or a cancel.

        `trials` includes those of earlier runs. `importances` add up to 1, the largest first, and
        are empty if too few trials completed.
        """


@dataclass(frozen=True, eq=False, repr=False)
class TuningResult:
    """The outcome of `tune_xgboost`.

    Attributes:
        model: The model of the best completed trial.
        params: That trial's parameters, fixed and tuned, as `train_xgboost` takes them.
        trials: A row for each trial of the study: its `number`, a column for each tuned parameter,
            and `value`, `state` (COMPLETE, PRUNED or FAIL), `seconds`, `rounds` and `error`.
        value: The best trial's score.
        number: The best trial's number.
        metric: What was optimized: the set and its metric, such as "valid auc".
        direction: "minimize" or "maximize".
        importances: Each tuned parameter's share in explaining the scores.
        mlflow_run_id: With `tracking`, the MLflow run that the trials are nested in.
    """

    # Results that Prefect has persisted refer to this class by its path, and to these names.
    model: Model
    params: dict[str, Any]
    trials: pd.DataFrame
    value: float
    number: int
    metric: str
    direction: Direction
    importances: dict[str, float]
    mlflow_run_id: str | None = None

    def __repr__(self) -> str:
        return f"<TuningResult: {self._summary()}>"

    def _summary(self) -> str:
        return f"{self.metric} {self.value:.5g} in trial {self.number}, of {len(self.trials):,}"

    def _repr_html_(self) -> str:
        title = Markup(f"<b>{escaped(f'Best {self._summary()} trials')}</b>")
        states = self.trials["state"].value_counts()
        completed = self.trials[self.trials["state"] == "COMPLETE"].drop(columns=["state", "error"])
        best = completed.sort_values("value", ascending=self.direction == "minimize", kind="stable")
        rows = [map(_cell, row) for row in best.head(_SHOWN_TRIALS).itertuples(index=False)]
        shares = [[name, f"{share:.0%}", bar(share)] for name, share in self.importances.items()]
        counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
        tables = [
            table(list(best.columns), map(list, rows), f"The best trials of {counts}"),
            table(["Best parameter", "Value"], [[k, _cell(v)] for k, v in self.params.items()]),
            table(["Parameter", "Importance", ""], shares),
        ]
        return f"<div>{paragraph(title)}{side_by_side(tables)}</div>"


def trials_frame(trials: Iterable[FinishedTrial]) -> pd.DataFrame:
    """Return the table of trials. A parameter that a trial lacks is missing in its row.

    >>> list(trials_frame([FinishedTrial(0, {"eta": 0.1}, 0.5, "COMPLETE", 2.0)]))
    ['number', 'eta', 'value', 'state', 'seconds', 'rounds', 'error']
    """
    ordered = sorted(trials, key=lambda trial: trial.number)
    names = dict.fromkeys(name for trial in ordered for name in trial.params)
    rows = [_row(trial) for trial in ordered]
    return pd.DataFrame(rows, columns=[OWN_COLUMNS[0], *names, *OWN_COLUMNS[1:]])


def _row(trial: FinishedTrial) -> Mapping[str, Any]:
    return trial.params | {name: getattr(trial, name) for name in OWN_COLUMNS}


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.5g}"
    return value
