"""Passes on each trial that has ended: to the study's storage, the log and the listeners."""

from collections.abc import Sequence

from optuna.trial import FrozenTrial

from prefect_hetero.diagnostics.progress import ProgressReporter, run_logger, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.training.tuning.result import FinishedTrial, SearchListener
from prefect_hetero.training.tuning.storage import StoredStudy
from prefect_hetero.training.tuning.study import Study


class Recorder:
    """It logs no notice for a trial, as the scheduler would keep each until the run ends."""

    def __init__(
        self,
        study: Study,
        stored: StoredStudy | None,
        metric: str,
        progress: ProgressReporter,
        listeners: Sequence[SearchListener],
    ) -> None:
        self._study, self._stored, self._metric = study, stored, metric
        self._progress, self._listeners = progress, listeners
        self._unsaved: list[FrozenTrial] = []
        self._done = 0

    def record(self, trial: FinishedTrial, frozen: FrozenTrial) -> None:
        self._unsaved.append(frozen)
        if (error := self._save()) and len(self._unsaved) == 1:
            run_logger().warning("%s The search goes on, and tries again after each trial.", error)
        log = run_logger().warning if trial.state == "FAIL" else run_logger().info
        log("%s", describe(trial, self._metric))
        self._done += 1
        best = self._study.best()
        detail = f"best {self._metric} {best.value:.5g}" if best else ""
        # The next trial may end only minutes later, so none may go unreported.
        self._progress.update(self._done, detail, at_once=True)
        for listener in self._listeners:
            listener.trial_finished(trial)

    def finish(self) -> None:
        if error := self._save():
            warn(f"{error} A later run will not know the last {len(self._unsaved)} trial(s).")

    def _save(self) -> HeteroError | None:
        """An outage of the storage must not cost the hours that the search has taken."""
        while self._unsaved:
            try:
                if self._stored:
                    self._stored.add(self._unsaved[0])
            except HeteroError as error:
                return error
            del self._unsaved[0]
        return None


def describe(trial: FinishedTrial, metric: str) -> str:
    """Return a trial's line in the log.

    >>> describe(FinishedTrial(7, {"eta": 0.123456}, 0.5, "PRUNED", 2, rounds=9), "valid auc")
    'Trial 7 (eta=0.1235) was pruned after 9 rounds, at valid auc 0.5.'
    """
    values = (
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.params.items()
    )
    name = f"Trial {trial.number}" + f" ({', '.join(values)})" * bool(trial.params)
    if trial.state == "FAIL":
        return f"{name} failed. {trial.error}"
    if trial.state == "PRUNED":
        score = f", at {metric} {trial.value:.5g}" if trial.rounds else ""
        return f"{name} was pruned after {trial.rounds} rounds{score}."
    return f"{name} reached {metric} {trial.value:.5g} in {trial.seconds:.1f} s."
