"""A search from start to end: checks all that it can, runs the trials, and builds the result."""

import math
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from prefect_hetero.dataset.capacity import Workload
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.metadata import ENCODING
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.side_by_side import run_side_by_side
from prefect_hetero.training.tuning.location import Location
from prefect_hetero.training.tuning.recording import Recorder
from prefect_hetero.training.tuning.result import SearchListener, TuningResult, trials_frame
from prefect_hetero.training.tuning.sampling import Params, checked_space, plain
from prefect_hetero.training.tuning.settings import SearchSettings, last_metric
from prefect_hetero.training.tuning.space import without_none
from prefect_hetero.training.tuning.storage import StoredStudy
from prefect_hetero.training.tuning.study import Study, check_continues
from prefect_hetero.training.tuning.trials import Trained, TrialJobs, score_of
from prefect_hetero.training.xgboost.attempt import workload_of
from prefect_hetero.training.xgboost.inputs import distinct_datasets
from prefect_hetero.training.xgboost.parameters import (
    MACHINE_PARAMETERS,
    is_binned,
    max_bin_of,
    needs_one_worker,
    with_objective,
)
from prefect_hetero.training.xgboost.plan import TrainingPlan, as_trained_model, plan_training


class Search:
    """Creating one checks the arguments, and trains nothing. `context` is the GPU pool's."""

    def __init__(
        self,
        matrix: object,
        evals: object,
        space: object,
        params: Mapping[str, Any] | None,
        settings: SearchSettings,
        context: PlacementContext,
    ) -> None:
        self._began, self._settings, self._context = time.monotonic(), settings, context
        if not isinstance(params or {}, Mapping):
            raise HeteroError(f"`params` must be a dict, but is a {type(params).__name__}.")
        self._datasets, self._sets = distinct_datasets(matrix, {} if evals is None else evals)
        if not self._sets:
            raise HeteroError('A search needs a set to score, as in evals={"valid": matrix}.')
        self._space = checked_space(space, without_none(params or {}), self._with_objective)
        # The first plan brings the sets to one encoding, and the others find nothing left to do.
        self._datasets = self._plan(self._space.probes[0]).datasets
        self._probes = [self._plan(probe) for probe in self._space.probes]
        self._metric_name = last_metric(self._probes[0].metadata.parameters)
        self._metric = f"{list(self._sets)[-1]} {self._metric_name}"
        self._direction = settings.direction(self._metric_name)

    def run(
        self,
        location: Location | None = None,
        task_run: str | None = None,
        listeners: Sequence[SearchListener] = (),
    ) -> TuningResult:
        """Run the trials. Those that `task_run` has stored before count as this run's."""
        settings = self._settings
        with ExitStack() as stack:
            stored = None
            if location:
                stored = stack.enter_context(closing(StoredStudy(location, self._direction)))
            study = self._open(stored, task_run or uuid.uuid4().hex)
            count = max(settings.trials - study.done_by_this_task, 0)
            if not (count or study.best() or study.done_by_this_task):
                raise HeteroError(
                    "trials must be a whole number of at least 1, not 0, unless `study` already "
                    "has a completed trial."
                )
            self._announce(count)
            for listener in listeners:
                listener.started(count, self._metric, self._direction)
            progress = stack.enter_context(
                ProgressReporter(self._context, "Tuning", count, is_training=True)
            )
            recorder = Recorder(study, stored, self._metric, progress, listeners)
            deadline = self._began + (settings.timeout_seconds or math.inf)
            jobs = TrialJobs(
                study, self._space, settings, self._plan, count, deadline, recorder.record
            )
            size = self._group_size()
            run_side_by_side(
                jobs, self._datasets, self._workload(), self._context, workers_per_job=size
            )
            recorder.finish()
        if jobs.started < count:
            log_notice(
                f"The search started {jobs.started} of its {count} trials before its "
                f"{settings.timeout_seconds:g} s were over."
            )
        return self._result(study, jobs.kept, listeners)

    def _with_objective(self, params: Params) -> Params:
        train = self._datasets[0]
        return with_objective(params, train.metadata, train.statistics)[0]

    def _plan(self, tuned: Params) -> TrainingPlan:
        settings = self._settings
        return plan_training(
            self._datasets,
            self._sets,
            without_none(self._space.fixed | tuned),
            settings.rounds,
            self._context,
            early_stopping_rounds=settings.early_stopping_rounds,
            maximize=settings.maximize,
        )

    def _open(self, stored: StoredStudy | None, task_run: str) -> Study:
        if not stored:
            return Study(self._settings, self._direction, {}, task_run)
        origin, where = self._origin(), str(stored.location)
        check_continues(stored.trials, origin, self._space.distributions, where)
        if stored.direction != self._direction:
            raise HeteroError(
                f"The study {where} was created to {stored.direction} its score, but this search "
                f"has to {self._direction} {self._metric}. Give another `study` or `study_name`."
            )
        count = len(stored.trials)
        state = f"is continued from {count} trial{'s' * (count > 1)}" if count else "is new"
        log_notice(f"The study {where} {state}.")
        return Study(self._settings, self._direction, origin, task_run, stored.trials)

    def _origin(self) -> dict[str, Any]:
        """Return what a trial's score depends on, besides its own parameters."""
        train, scored = self._datasets[0], self._datasets[list(self._sets.values())[-1]]
        ignored = (*MACHINE_PARAMETERS, "eval_metric")
        origin = {
            "training set": self._checksum(train),
            "scored set": self._checksum(scored),
            "the metric": self._metric_name,
            "rounds": self._settings.rounds,
            "early_stopping_rounds": self._settings.early_stopping_rounds,
            "params": {k: v for k, v in self._space.fixed.items() if k not in ignored},
        }
        return dict(plain(origin))

    def _checksum(self, dataset: Dataset) -> str:
        encoding = repr([getattr(dataset.metadata, name) for name in ENCODING if name != "label"])
        return (
            f"{dataset.fingerprint(self._context)}:{uuid.uuid5(uuid.NAMESPACE_OID, encoding).hex}"
        )

    def _announce(self, count: int) -> None:
        log_notice(
            f"The search runs {count} trial{'s' * (count != 1)} to {self._direction} "
            f"{self._metric}, and tunes {self._space.description}."
        )
        for doubt in self._space.doubts:
            warn(doubt)
        if list(self._sets.values())[-1] == 0:
            warn(
                "The last of `evals` is the training set, so the search will favour the model "
                "that overfits most. Put a validation set last."
            )
        params = [plan.config.params for plan in self._probes]
        if len(set(map(max_bin_of, params))) > 1 or not all(map(is_binned, params)):
            log_notice("With these values of max_bin or tree_method, trials bin the rows again.")

    def _group_size(self) -> int:
        settings = (needs_one_worker(plan.config.params) for plan in self._probes)
        if self._settings.workers_per_trial > 1 and all(found := list(settings)):
            log_notice(f"Each trial uses one worker, as XGBoost cannot distribute {found[0]}.")
            return 1
        return self._settings.workers_per_trial

    def _workload(self) -> Workload:
        """Return the most that any trial needs."""
        rows = [dataset.statistics.rows for dataset in self._datasets]
        loads = [asdict(workload_of(plan.config, rows)) for plan in self._probes]
        return Workload(**{name: max(load[name] for load in loads) for name in loads[0]})

    def _result(
        self, study: Study, kept: Trained | None, listeners: Sequence[SearchListener]
    ) -> TuningResult:
        trials, importances, best = trials_frame(study.trials), study.importances(), study.best()
        for listener in listeners:
            listener.finished(trials, importances)
        reasons = Counter(trial.error for trial in study.trials if trial.state == "FAIL")
        failures = f"{reasons.total()} of {len(trials)} trials failed."
        failures += "".join(f" {n} of them: {text}" for text, n in reasons.most_common(1))
        if not (best and kept):
            raise HeteroError(f"The search has no model, as no trial completed. {failures}")
        if reasons:
            warn(f"{failures} The column `error` of `trials` has the reasons.")
        log_notice(f"The best trial is number {best.number}, with {self._metric} {best.value:.5g}.")
        if not math.isclose(again := score_of(kept.final.history, self._settings), best.value):
            warn(
                f"Trial {best.number} is from an earlier run, so its model was trained again. It "
                f"now scores {again:.5g}, as row samples and bin edges depend on the workers."
            )
        return TuningResult(
            model=as_trained_model(kept.plan, kept.final, self._context),
            params=without_none(self._space.fixed | study.tuned(best.number)),
            trials=trials,
            value=best.value,
            number=best.number,
            metric=self._metric,
            direction=self._direction,
            importances=importances,
        )
