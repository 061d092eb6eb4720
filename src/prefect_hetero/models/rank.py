"""One worker's part in a training."""

import json
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xgboost
from distributed import get_worker, secede
from xgboost import collective

from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models.checkpoints import Checkpoint
from prefect_hetero.models.devices import arrays_for
from prefect_hetero.models.history import History
from prefect_hetero.models.packing import ARRAYS, Part, join_parts
from prefect_hetero.placement.confinement import this_task_is_cancelled
from prefect_hetero.placement.labels import Label
from prefect_hetero.placement.scheduler import Coordinator
from prefect_hetero.placement.scope import Scope

_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class Course:
    """What is to be trained.

    Attributes:
        sets: The name of each set to evaluate, and its matrix. Matrix 0 is the one trained on.
        note: Where on the scheduler the first rank leaves its checkpoints and its progress.
    """

    params: dict[str, Any]
    rounds: int
    feature_names: list[str]
    sets: dict[str, int]
    early_stopping_rounds: int | None
    checkpoint_seconds: float
    checkpoint_rounds: int | None
    origin: dict[str, Any]
    label: Label
    note: str
    start: bytes | None = field(default=None, repr=False)

    @property
    def progress_note(self) -> str:
        return f"{self.note}-progress"


def train_rank(
    course: Course, rank: int, tracker: dict[str, Any] | None, shares: list[list[Part]]
) -> bytes | None:
    """Train on this worker's share of each matrix. The first rank returns the last checkpoint."""
    # This thread may wait for its peers for long, and must not keep other work from the worker.
    secede()
    params = {
        "nthread": course.params.get("n_jobs") or get_worker().state.nthreads,
        **course.params,
    }
    start = Checkpoint.from_bytes(course.start) if course.start else None
    watcher = _Watcher(course, rank, start.history if start else {})
    together: AbstractContextManager[Any] = nullcontext()
    if tracker:
        together = collective.CommunicatorContext(**tracker, dmlc_task_id=f"{rank:06d}")
    with together, xgboost.config_context(nthread=params["nthread"]):
        matrices = [train := _matrix(shares[0], course, params, None)]
        matrices += [_matrix(parts, course, params, train) for parts in shares[1:]]
        booster = xgboost.train(
            params,
            train,
            course.rounds - (start.rounds if start else 0),
            evals=[(matrices[index], f"set{n}") for n, index in enumerate(course.sets.values())],
            xgb_model=start.booster if start else None,
            callbacks=[watcher],
            verbose_eval=False,
        )
    return None if rank else Checkpoint(booster, watcher.history, course.origin).to_bytes()


class _Parts(xgboost.DataIter):
    def __init__(self, parts: list[Part], feature_names: list[str]) -> None:
        self._parts, self._names, self._next = parts, feature_names, 0
        super().__init__()

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next == len(self._parts):
            return False
        input_data(**_arrays(self._parts[self._next]), feature_names=self._names)
        self._next += 1
        return True


def _matrix(parts: list[Part], course: Course, params: dict[str, Any], ref: Any) -> xgboost.DMatrix:
    on_card, names = params["device"] == "cuda", course.feature_names
    if not parts:
        # A worker with no rows of a validation set must still take part in computing its metric.
        xp = arrays_for(on_card)
        parts = [{"data": xp.empty((0, len(names)), "float32"), "label": xp.empty(0, "float32")}]
    if params.get("booster") == "gblinear" or params.get("tree_method") in ("approx", "exact"):
        whole = join_parts(parts, on_card) if len(parts) > 1 else parts[0]
        return xgboost.DMatrix(**_arrays(whole), feature_names=names, nthread=params["nthread"])
    return xgboost.QuantileDMatrix(
        _Parts(parts, names),
        ref=ref,
        max_bin=int(params.get("max_bin", 256)),
        nthread=params["nthread"],
    )


def _arrays(part: Part) -> dict[str, Any]:
    return {name: part[name] for name in ARRAYS if name in part}


class _Watcher(xgboost.callback.TrainingCallback):
    """Keeps the history across resumes, reports to the scheduler, and decides when to stop."""

    def __init__(self, course: Course, rank: int, history: History) -> None:
        self.history, self._course, self._rank = history, course, rank
        self._scope = Scope(course.label, folder="")
        self._saved, self._reported = time.monotonic(), 0.0
        self._saved_round = 0

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        course = self._course
        if epoch == 0 and course.params["device"] == "cuda":
            _check_on_card(model)
        for name, metrics in zip(course.sets, evals_log.values(), strict=False):
            for metric, values in metrics.items():
                self.history.setdefault(name, {}).setdefault(metric, []).append(float(values[-1]))
        stop = this_task_is_cancelled()
        if self._rank == 0 and not stop:
            self._report(model)
            stop = histories.has_stalled(self.history, course.early_stopping_rounds)
        if collective.is_distributed():
            # Ranks that stopped at different rounds would wait for each other for ever.
            stop = collective.allreduce(np.array([stop], "int32"), collective.Op.MAX)[0]
        return bool(stop)

    def _report(self, booster: xgboost.Booster) -> None:
        course, now, done = self._course, time.monotonic(), booster.num_boosted_rounds()
        by_rounds = course.checkpoint_rounds and done % course.checkpoint_rounds == 0
        saves = by_rounds or now - self._saved >= course.checkpoint_seconds
        if saves:
            self._leave(course.note, Checkpoint(booster, self.history, course.origin).to_bytes())
            self._saved, self._saved_round = time.monotonic(), done
        if saves or now - self._reported >= _PROGRESS_SECONDS:
            self._reported = now
            progress = (done, histories.scores_at(self.history, -1), self._saved_round)
            self._leave(course.progress_note, pickle.dumps(progress))

    def _leave(self, name: str, note: bytes) -> None:
        self._scope.ask(Coordinator.put_note, self._course.label.task, name, note)


def _check_on_card(booster: xgboost.Booster) -> None:
    """XGBoost falls back to the CPU with no more than a warning."""
    device = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if not device.startswith("cuda"):
        raise HeteroError(
            f"The GPU worker {get_worker().name} has a card, but its XGBoost cannot use it. "
            "Install `xgboost` there in place of `xgboost-cpu`, and check the CUDA driver."
        )
