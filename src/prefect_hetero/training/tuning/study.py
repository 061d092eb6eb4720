"""A search's Optuna study: asks, prunes and tells, and continues from the stored trials.

The study that the sampler and the pruner read is in memory, and a trial is copied to the storage
once it has ended. So no round waits for a database, and a killed run leaves no trial RUNNING.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.trial import FrozenTrial, TrialState

from prefect_hetero.errors import HeteroError
from prefect_hetero.training.tuning.quiet import create_study
from prefect_hetero.training.tuning.result import Direction, FinishedTrial, State
from prefect_hetero.training.tuning.settings import SearchSettings

FORMAT_VERSION = 1
_ATTRIBUTE = "prefect_hetero"
_NEW_STUDY = "Give another `study` or `study_name`"
# Trials are pruned once this many have completed, and not in the first fifth of their rounds.
_STARTUP_TRIALS, _MOST_WARMUP_ROUNDS = 5, 20


class Study:
    """Optuna's study, with what we record of each trial. It does no I/O.

    Args:
        origin: What the scores depend on, besides the tuned parameters. JSON must hold it.
        task_run: Names this task run, which Dask may start again if its worker is lost.
        earlier: The stored trials.
    """

    def __init__(
        self,
        settings: SearchSettings,
        direction: Direction,
        origin: Mapping[str, Any],
        task_run: str,
        earlier: Iterable[FrozenTrial] = (),
    ) -> None:
        self._origin, self._task_run, self.direction = origin, task_run, direction
        # The storage numbers trials as they end, and we as they start.
        earlier = sorted(earlier, key=lambda trial: _record(trial)["number"])
        # With the same seed, a later run would repeat the first one's random trials.
        seed = int(np.random.SeedSequence([settings.seed, len(earlier)]).generate_state(1)[0])
        warmup = min(settings.rounds // 5, _MOST_WARMUP_ROUNDS)
        median = optuna.pruners.MedianPruner(_STARTUP_TRIALS, warmup)
        self._study = create_study(
            direction=direction,
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=median if settings.prune else optuna.pruners.NopPruner(),
        )
        self._study.add_trials(earlier)
        self.trials = [_finished(trial) for trial in self._study.get_trials(deepcopy=False)]
        self.done_by_this_task = sum(_record(trial)["task_run"] == task_run for trial in earlier)

    def ask(self) -> optuna.Trial:
        return self._study.ask()

    def tell(
        self, trial: optuna.Trial, outcome: FinishedTrial, tuned: Mapping[str, Any]
    ) -> FrozenTrial:
        """End a trial, and return it as it is to be stored."""
        record = {
            "format_version": FORMAT_VERSION,
            "origin": self._origin,
            "task_run": self._task_run,
            "number": trial.number,
            "tuned": dict(tuned),
            "seconds": outcome.seconds,
            "rounds": outcome.rounds,
            "error": outcome.error,
        }
        trial.set_user_attr(_ATTRIBUTE, record)
        value = outcome.value if outcome.state == "COMPLETE" else None
        self.trials.append(replace(outcome, history={}))
        return self._study.tell(trial, value, TrialState[outcome.state])

    def best(self) -> FinishedTrial | None:
        """Return the completed trial with the best score, and of equals the first."""
        sign = -1 if self.direction == "maximize" else 1
        completed = [trial for trial in self.trials if trial.state == "COMPLETE"]
        return min(completed, key=lambda trial: (sign * trial.value, trial.number), default=None)

    def tuned(self, number: int) -> dict[str, Any]:
        """Return the parameters that an ended trial gave to XGBoost, besides the fixed ones."""
        return dict(_record(self._study.get_trials(deepcopy=False)[number])["tuned"])

    def importances(self) -> dict[str, float]:
        """Return each parameter's share by PED-ANOVA, which needs no scikit-learn."""
        scores = [trial.value for trial in self.trials if trial.state == "COMPLETE"]
        if len(scores) < _STARTUP_TRIALS or len(set(scores)) == 1:
            return {}
        evaluator = optuna.importance.PedAnovaImportanceEvaluator()
        try:
            shares = optuna.importance.get_param_importances(self._study, evaluator=evaluator)
        except (ValueError, ArithmeticError):
            # A search's model is worth more than this chart.
            return {}
        return {name: float(share) for name, share in shares.items() if math.isfinite(share)}


def check_continues(
    earlier: Iterable[FrozenTrial],
    origin: Mapping[str, Any],
    distributions: Mapping[str, BaseDistribution],
    where: str,
) -> None:
    """Raise unless the stored trials can be compared with this search's."""
    for trial in earlier:
        if not isinstance(record := trial.user_attrs.get(_ATTRIBUTE), dict):
            raise HeteroError(
                f"The study {where} has trials that `tune_xgboost` did not make, so it cannot tell "
                f"what their scores mean. {_NEW_STUDY}."
            )
        if record["format_version"] > FORMAT_VERSION:
            raise HeteroError(f"The study {where} is from a newer release. Upgrade prefect-hetero.")
        # A failed trial has no score, and correcting its cause must not cost the study.
        if trial.state != TrialState.FAIL and (found := _differences(record["origin"], origin)):
            raise HeteroError(
                f"The study {where} cannot be continued, as its scores could not be compared with "
                f"new ones: {'; '.join(found)}. {_NEW_STUDY}, or undo that change."
            )
        for name in trial.distributions.keys() & distributions.keys():
            try:
                check_distribution_compatibility(trial.distributions[name], distributions[name])
            except ValueError:
                raise HeteroError(
                    f"The study {where} has tuned {name!r} as {trial.distributions[name]}, but "
                    f"`space` has {distributions[name]}. Only the bounds of a range may change. "
                    f"{_NEW_STUDY}, or undo that change."
                ) from None


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Say what has changed. A checksum means nothing to the user, so it is not shown."""
    found = []
    for name in dict.fromkeys([*new, *old]):
        before, now = old.get(name), new.get(name)
        if name == "params":
            found += _differences(before or {}, now or {})
        elif before != now and name.endswith(" set"):
            found.append(f"the {name} has other rows or columns")
        elif before != now:
            before, now = ("not set" if each is None else repr(each) for each in (before, now))
            found.append(f"{name} was {before} and is now {now}")
    return found


def _record(trial: FrozenTrial) -> Mapping[str, Any]:
    return cast(Mapping[str, Any], trial.user_attrs[_ATTRIBUTE])


def _finished(trial: FrozenTrial) -> FinishedTrial:
    record = _record(trial)
    return FinishedTrial(
        number=trial.number,
        params=trial.params | record["tuned"],
        value=math.nan if trial.value is None else trial.value,
        state=cast(State, trial.state.name),
        seconds=record["seconds"],
        error=record["error"],
        rounds=record["rounds"],
    )
