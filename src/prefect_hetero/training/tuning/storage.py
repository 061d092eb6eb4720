"""The stored copy of a study, which later runs continue. It holds only trials that have ended."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.failures import on_this_worker
from prefect_hetero.training.tuning.journal import FolderJournal
from prefect_hetero.training.tuning.location import Database, Location
from prefect_hetero.training.tuning.quiet import create_study
from prefect_hetero.training.tuning.result import Direction
from prefect_hetero.utils.urls import redact

T = TypeVar("T")
_ENDED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)


class StoredStudy:
    """Every failure is a HeteroError that holds nothing of the URL's password.

    Attributes:
        direction: The one that the study was created with.
        trials: The trials that had ended when it was opened.
    """

    def __init__(self, location: Location, direction: Direction) -> None:
        self.location = location
        self._storage = self._guarded("opened", self._connect)
        options = {"storage": self._storage, "study_name": location.name, "load_if_exists": True}
        try:
            self._study = self._guarded(
                "opened", lambda: create_study(direction=direction, **options)
            )
            self.direction = " and ".join(each.name.lower() for each in self._study.directions)
            self.trials = self._guarded("read", lambda: self._study.get_trials(states=_ENDED))
        except BaseException:
            self.close()
            raise

    def add(self, trial: FrozenTrial) -> None:
        self._guarded("written", lambda: self._study.add_trial(trial))

    def close(self) -> None:
        """A worker outlives the search, and would keep the database's connections open."""
        if isinstance(self._storage, RDBStorage):
            with suppress(Exception):
                self._storage.remove_session()
                self._storage.engine.dispose()

    def _connect(self) -> BaseStorage:
        if not isinstance(self.location, Database):
            return JournalStorage(FolderJournal(self.location.folder))
        if self.location.file:
            os.makedirs(os.path.dirname(self.location.file), exist_ok=True)
        # A database may close a connection that is idle during a long trial.
        return RDBStorage(self.location.url, engine_kwargs={"pool_pre_ping": True})

    def _guarded(self, verb: str, action: Callable[[], T]) -> T:
        try:
            return action()
        except Exception as error:
            reason = redact(self.location.scrub(_reason(error)))
        # Outside the handler, so that the driver's error does not travel along as the context.
        raise HeteroError(f"The study {self.location} could not be {verb}. {reason}")


def _reason(error: BaseException) -> str:
    if isinstance(error, HeteroError):
        return str(error)
    if isinstance(error, ImportError):
        missing = getattr(error.__cause__, "name", None) or error.name or "its driver"
        return f"The database's driver is missing{on_this_worker()}. Install {missing} there."
    if isinstance(error, optuna.exceptions.StorageInternalError) and error.__cause__:
        error = error.__cause__
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {text}. Check `study`, and that this worker can reach it."
