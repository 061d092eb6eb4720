"""The trials of a search, as jobs for the groups of GPU workers."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.errors import HeteroError, PlacementError
from prefect_hetero.models import history as histories
from prefect_hetero.models.history import History
from prefect_hetero.training.tuning.result import FinishedTrial, State
from prefect_hetero.training.tuning.sampling import Params, Space
from prefect_hetero.training.tuning.settings import SearchSettings
from prefect_hetero.training.tuning.study import Study
from prefect_hetero.training.worker_group import WorkerGroup, WorkerLost
from prefect_hetero.training.xgboost.attempt import train_on_group
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.plan import TrainingPlan

_LONGEST_ERROR = 1000


@dataclass
class RunningTrial:
    """A trial from when it is asked for until it is told.

    Attributes:
        refusal: Why it has no parameters to train with.
        history: The rounds that the study has been given.
    """

    trial: optuna.Trial
    rounds: int
    tuned: Params = field(default_factory=dict)
    refusal: Exception | None = None
    history: History = field(default_factory=dict)
    is_pruned: bool = False
    started: float = field(default_factory=time.monotonic)

    def watch(self, history: History) -> bool:
        """Report each new round in order, so that when they arrive does not change the outcome."""
        if self.is_pruned or not history:
            return self.is_pruned
        scores, done = _scores(history), histories.rounds_in(self.history)
        if len(scores) < done:
            # The trial is running again, after its worker was lost.
            return False
        while done < len(scores) and not self.is_pruned:
            self.trial.report(scores[done], done)
            done += 1
            self.is_pruned = done < self.rounds and self.trial.should_prune()
        self.history = histories.from_json(history, done)
        return self.is_pruned


@dataclass(frozen=True)
class Retraining:
    """The best trial is one of an earlier run, whose model was not kept."""

    number: int


@dataclass(frozen=True)
class Trained:
    """A completed trial's booster."""

    number: int
    plan: TrainingPlan
    final: Checkpoint


class TrialJobs:
    """Implements `side_by_side.Jobs`. Of all the boosters, it keeps only the best.

    Args:
        plan: Checks and plans a training with the given tuned parameters.
        count: How many trials to run at most.
        deadline: The `time.monotonic()` after which no further trial starts.
        on_end: Hears of each trial that has ended, one at a time.
    """

    def __init__(
        self,
        study: Study,
        space: Space,
        settings: SearchSettings,
        plan: Callable[[Params], TrainingPlan],
        count: int,
        deadline: float,
        on_end: Callable[[FinishedTrial, FrozenTrial], None],
    ) -> None:
        self._study, self._space, self._settings, self._plan = study, space, settings, plan
        self._count, self._deadline, self._on_end = count, deadline, on_end
        self._study_lock, self._end_lock = threading.Lock(), threading.Lock()
        self._is_retraining = False
        self.started = 0
        self.kept: Trained | None = None

    def take(self) -> RunningTrial | Retraining | None:
        with self._study_lock:
            if self.started < self._count and not self._is_out_of_time():
                self.started += 1
                job = RunningTrial(self._study.ask(), self._settings.rounds)
                try:
                    job.tuned = self._space.suggest(job.trial)
                except (HeteroError, optuna.TrialPruned) as error:
                    job.refusal = error
                return job
            if (best := self._study.best()) and not (self.kept or self._is_retraining):
                self._is_retraining = True
                return Retraining(best.number)
            return None

    def run(
        self, job: RunningTrial | Retraining, datasets: list[Dataset], group: WorkerGroup
    ) -> None:
        if isinstance(job, Retraining):
            return self._retrain(job.number, datasets, group)
        if isinstance(job.refusal, optuna.TrialPruned) or job.is_pruned:
            return self._end(job, "PRUNED", _last_score(job.history))
        if job.refusal:
            return self.give_up(job, job.refusal)
        try:
            plan = self._plan(job.tuned)
            final = train_on_group(plan.config, datasets, group, job.watch)
        except (WorkerLost, PlacementError):
            raise
        except Exception as error:
            group.context.check_cancelled()
            return self.give_up(job, error)
        if job.is_pruned:
            return self._end(job, "PRUNED", _last_score(job.history))
        job.history = final.history
        if not math.isfinite(value := score_of(final.history, self._settings)):
            return self._end(job, "FAIL", error=f"Its score is {value}.")
        self._end(job, "COMPLETE", value, trained=Trained(job.trial.number, plan, final))

    def give_up(self, job: RunningTrial | Retraining, error: Exception) -> None:
        if isinstance(job, Retraining):
            raise error
        text = str(error) if isinstance(error, HeteroError) else f"{type(error).__name__}: {error}"
        self._end(job, "FAIL", error=text[:_LONGEST_ERROR])

    def _is_out_of_time(self) -> bool:
        """A search that has nothing to show yet runs one trial, however long it waited for it."""
        return time.monotonic() >= self._deadline and bool(self.started or self._study.best())

    def _retrain(self, number: int, datasets: list[Dataset], group: WorkerGroup) -> None:
        with self._study_lock:
            tuned = self._study.tuned(number)
        plan = self._plan(tuned)
        # A trial that is still running may turn out better.
        final = train_on_group(plan.config, datasets, group, lambda _: self.kept is not None)
        with self._study_lock:
            self.kept = self.kept or Trained(number, plan, final)

    def _end(
        self,
        job: RunningTrial,
        state: State,
        value: float = math.nan,
        error: str = "",
        trained: Trained | None = None,
    ) -> None:
        params: dict[str, Any] = job.trial.params | job.tuned
        seconds, rounds = time.monotonic() - job.started, histories.rounds_in(job.history)
        outcome = FinishedTrial(
            job.trial.number, params, value, state, seconds, error, job.history, rounds
        )
        with self._study_lock:
            stored = self._study.tell(job.trial, outcome, job.tuned)
            if trained and (best := self._study.best()) and best.number == trained.number:
                self.kept = trained
        with self._end_lock:
            self._on_end(outcome, stored)


def score_of(history: History, settings: SearchSettings) -> float:
    """Return the score of the round that the model predicts with."""
    if history and settings.early_stopping_rounds:
        return histories.best_round(history, settings.maximize)[1]
    return _last_score(history)


def _scores(history: History) -> list[float]:
    return list(list(history.values())[-1].values())[-1]


def _last_score(history: History) -> float:
    return _scores(history)[-1] if history else math.nan
