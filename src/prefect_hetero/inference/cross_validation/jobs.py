"""Trains and scores each fold on the group of workers that it is given."""

import functools
import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any

import dask
from distributed.comm import get_address_host

from prefect_hetero.dataset import folding
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.dataset.folds import Folds
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.inference.cross_validation.scoring import FoldModel, score_fold
from prefect_hetero.inference.evaluation import Metric
from prefect_hetero.inference.measuring import Measures, combine
from prefect_hetero.inference.user_metrics import UserMetric
from prefect_hetero.models.model import Model
from prefect_hetero.placement.confinement import release
from prefect_hetero.training.side_by_side import while_alive
from prefect_hetero.training.worker_group import WorkerGroup
from prefect_hetero.training.xgboost.attempt import train_on_group
from prefect_hetero.training.xgboost.parameters import choose_device
from prefect_hetero.training.xgboost.plan import plan_training


@dataclass(frozen=True)
class FoldSettings:
    """What all folds have in common.

    Attributes:
        params: XGBoost's parameters, with the objective.
        model: A model with no trees, of the kind that each fold trains.
        metrics: By the names of their columns.
        own: Those of them that are the user's functions.
    """

    folds: Folds
    params: dict[str, Any]
    rounds: int
    model: Model
    metrics: dict[str, Metric]
    own: list[UserMetric]
    measures: Measures


class FoldJobs:
    """The folds, as the jobs of `run_side_by_side`.

    Attributes:
        scores: The metrics of each finished fold, by its number.
    """

    def __init__(self, settings: FoldSettings, progress: ProgressReporter) -> None:
        self._settings, self._progress, self._lock = settings, progress, threading.Lock()
        numbers = range(settings.folds.count)
        # By time, the last fold is the largest. If it started last, the other groups would idle.
        self._waiting = iter(numbers if settings.folds.time is None else reversed(numbers))
        self._rounds: dict[int, int] = {}
        self.scores: dict[int, dict[str, float]] = {}

    def take(self) -> int | None:
        return next(self._waiting, None)

    def run(self, job: int, datasets: list[Dataset], group: WorkerGroup) -> None:
        (dataset,) = datasets
        fold = self._train(job, dataset, group)
        scores = self._score(fold, dataset, group)
        text = ", ".join(f"{name} {value:.6g}" for name, value in scores.items())
        log_notice(f"Fold {job}, trained on {fold.metadata.rows:,} rows: {text}.")
        self.scores[job] = scores
        self._report(job, self._settings.rounds)

    def give_up(self, job: int, error: HeteroError) -> None:
        raise HeteroError(f"Fold {job} could not be finished. {error}") from None

    def _train(self, number: int, dataset: Dataset, group: WorkerGroup) -> FoldModel:
        """Each fold finds bin edges of its own, as those of all rows would leak into it."""
        settings, context = self._settings, group.context
        futures = folding.survey_training_set(dataset, settings.folds, number, context)
        group.wait(futures)
        surveys = context.client.gather(futures)
        train, encoding = folding.training_set(dataset, settings.folds, number, surveys, context)
        try:
            plan = plan_training([train], {}, settings.params, settings.rounds, context)
            group.wait(train.futures)
            report = functools.partial(self._report, number)
            booster = train_on_group(plan.config, plan.datasets, group, progress=report).booster
        finally:
            release(train.futures)
        params = settings.params | {"device": choose_device(settings.params, group.has_gpus)}
        raw = bytes(booster.save_raw("ubj"))
        return FoldModel(number, raw, params, plan.metadata, encoding, settings.measures)

    def _score(self, fold: FoldModel, dataset: Dataset, group: WorkerGroup) -> dict[str, float]:
        settings = self._settings
        assigned = {at: refs for at, refs in dataset.assign(group.addresses).items() if refs}
        hosts, futures = Counter(map(get_address_host, assigned)), []
        try:
            results = []
            for at, refs in assigned.items():
                on_host, partitions = hosts[get_address_host(at)], [ref.future for ref in refs]
                futures.append(group.submit(at, score_fold, fold, on_host, partitions))
                results += [dask.delayed(futures[-1])[index] for index in range(len(refs))]
            group.wait(futures)
            names, model = settings.measures.names, settings.model
            named, own = while_alive(group, lambda: combine(results, names, settings.own, model))
        finally:
            release(futures)
        return {key: own[key] if callable(m) else named[m] for key, m in settings.metrics.items()}

    def _report(self, number: int, rounds: int) -> None:
        with self._lock:
            self._rounds[number] = rounds
            detail = f"{len(self.scores)} of {self._settings.folds.count} folds are done."
            self._progress.update(sum(self._rounds.values()), detail)
