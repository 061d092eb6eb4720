"""The XGBoost callback that runs on each worker between two rounds of boosting."""

import json
import pickle
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost
from distributed import get_worker
from xgboost import collective
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models.history import History
from prefect_hetero.placement.confinement import this_task_is_cancelled
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.xgboost.bins import BinEdges
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import Hooks, RoundReport, TrainConfig

_PROGRESS_SECONDS = 0.2


class RoundCallback(TrainingCallback):
    """Keeps the history across resumes, reports to the scheduler, and decides when to stop.

    The user's callbacks run inside it. So they see the sets under their own names, and rounds
    counted from the training's start, and all workers stop when one of them says so.
    """

    def __init__(
        self,
        config: TrainConfig,
        hooks: Hooks,
        sets: Mapping[str, xgboost.DMatrix],
        start: Checkpoint | None,
        bin_edges: BinEdges | None,
    ) -> None:
        self._bin_edges = bin_edges
        self._config, self._hooks, self._sets = config, hooks, sets
        self._history: History = start.history if start and sets else {}
        self._inherited, self._done = (start.inherited, start.rounds) if start else (0, 0)
        self._resumed_at, self._ended = self._done, False
        self._context = PlacementContext(config.annotation, folder="")
        self._saved, self._reported = time.monotonic(), 0.0
        self._saved_round, self._asked = 0, 0.0

    def checkpoint(self, booster: xgboost.Booster) -> Checkpoint:
        origin, device = self._config.origin, self._config.params["device"]
        ended = self._ended or booster.num_boosted_rounds() != self._inherited + self._done
        return Checkpoint(
            booster, self._history, origin, self._inherited, device, ended, self._bin_edges
        )

    def before_training(self, model: Any) -> Any:
        for callback in self._hooks.callbacks:
            model = callback.before_training(model)
            # These two have no effects but on the model, so their earlier rounds can be replayed.
            if isinstance(callback, EarlyStopping):
                callback.starting_round = self._inherited
            if isinstance(callback, EarlyStopping | LearningRateScheduler):
                for epoch in range(self._done):
                    past: Any = {
                        name: {
                            metric: values[epoch : epoch + 1] for metric, values in metrics.items()
                        }
                        for name, metrics in self._history.items()
                    }
                    callback.after_iteration(model, epoch, past)
        return model

    def after_training(self, model: Any) -> Any:
        for callback in self._hooks.callbacks:
            model = callback.after_training(model)
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if callbacks := self._hooks.callbacks:
            log: Any = self._history
            stop_requests = [each.before_iteration(model, self._done, log) for each in callbacks]
            (self._ended,) = on_any_worker(any(stop_requests))
        return self._ended

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        config, log = self._config, self._history
        if self._done == self._resumed_at and config.params["device"] == "cuda":
            _check_on_gpu(model)
        self._record(model, evals_log)
        stop_requests = [
            each.after_iteration(model, self._done, log)  # type: ignore[arg-type]
            for each in self._hooks.callbacks
        ]
        self._done += 1
        cancelled = this_task_is_cancelled()
        stalled = histories.has_stalled(log, config.early_stopping_rounds, config.maximize)
        is_over = any(stop_requests) or (not cancelled and self._is_told_to_stop())
        self._ended, stop = on_any_worker(is_over, cancelled or stalled)
        if collective.get_rank() == 0 and not (cancelled or self._ended):
            self._report(model)
        return self._ended or stop

    def _record(self, booster: xgboost.Booster, evals_log: Any) -> None:
        for index, (name, matrix) in enumerate(self._sets.items()):
            scores = {k: values[-1] for k, values in evals_log.get(f"set{index}", {}).items()}
            if self._hooks.metric:
                own = self._own_metric(booster, matrix)
                scores = {k: value for k, value in scores.items() if k not in own} | own
            for metric, value in scores.items():
                self._history.setdefault(name, {}).setdefault(metric, []).append(float(value))
        if self._config.early_stopping_rounds and not self._history:
            raise HeteroError("Early stopping needs a metric. Give `metric`, or eval_metric.")

    def _own_metric(self, booster: xgboost.Booster, matrix: xgboost.DMatrix) -> dict[str, float]:
        """Average the user's metric by rows. XGBoost would count even a worker that has none."""
        assert self._hooks.metric
        scores, rows = {}, matrix.num_row()
        if rows:
            predicted = booster.predict(matrix, output_margin=self._hooks.objective is not None)
            given = self._hooks.metric(predicted, matrix)
            try:
                pairs = given if isinstance(given, list) else [given]
                scores = {str(name): float(value) for name, value in pairs}
            except (TypeError, ValueError):
                raise HeteroError(
                    "`metric` must return a name and a number, or a list of such pairs, but "
                    f"returned a {type(given).__name__}."
                ) from None
        if not collective.is_distributed():
            return scores
        rank_with_rows = np.array([collective.get_rank() if rows else 0], "int32")
        root = int(collective.allreduce(rank_with_rows, collective.Op.MAX)[0])
        names = collective.broadcast(list(scores), root)
        sums = np.array([*(scores.get(name, 0) * rows for name in names), rows], "float64")
        sums = collective.allreduce(sums, collective.Op.SUM)
        return dict(zip(names, (sums[:-1] / sums[-1]).tolist(), strict=True))

    def _report(self, booster: xgboost.Booster) -> None:
        config, now, done = self._config, time.monotonic(), self._done
        by_rounds = config.checkpoint_rounds and done % config.checkpoint_rounds == 0
        saves = by_rounds or now - self._saved >= config.checkpoint_seconds
        if saves:
            self._publish(config.checkpoint_key, self.checkpoint(booster).to_bytes())
            self._saved, self._saved_round = time.monotonic(), done
        if saves or now - self._reported >= _PROGRESS_SECONDS:
            self._reported = now
            scores, history = histories.scores_at(self._history, -1), self._history
            report = RoundReport(
                done, scores, self._saved_round, history if config.is_watched else {}
            )
            self._publish(config.progress_key, pickle.dumps(report))

    def _is_told_to_stop(self) -> bool:
        config, now = self._config, time.monotonic()
        if not config.is_watched or collective.get_rank() or now - self._asked < _PROGRESS_SECONDS:
            return False
        self._asked = now
        return bool(self._context.ask(RunStore.get_note, config.annotation.task, config.stop_key))

    def _publish(self, name: str, value: bytes) -> None:
        self._context.ask(RunStore.put_note, self._config.annotation.task, name, value)


def on_any_worker(*flags: bool) -> list[bool]:
    """Combine flags over all workers, which would deadlock if they stopped at different rounds."""
    values = np.array(flags, "int32")
    if collective.is_distributed():
        values = collective.allreduce(values, collective.Op.MAX)
    return [bool(value) for value in values]


def _check_on_gpu(booster: xgboost.Booster) -> None:
    """XGBoost falls back to the CPU with no more than a warning."""
    device = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if not device.startswith("cuda"):
        raise HeteroError(
            f"The GPU worker {get_worker().name} has a GPU, but its XGBoost cannot use it. "
            "Install `xgboost` there in place of `xgboost-cpu`, and check the CUDA driver."
        )
