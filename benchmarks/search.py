"""The job that the tuning benchmarks run: Parquet files to the best of some fixed trials."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, NamedTuple, Self

import xgboost
from prefect import flow

from benchmarks.job import Job, generate
from benchmarks.peers import binned
from prefect_hetero import HeteroTaskRunner, make_dmatrix, read_data, tune_xgboost

METRIC = "logloss"
# Nothing here is random, so every contender should get the same score from each of the 24.
_GRID = {"lambda": (1, 10), "min_child_weight": (1, 20), "eta": (0.1, 0.3), "max_depth": (8, 6, 4)}


@dataclass(frozen=True)
class Search:
    """The training rows, a folder of validation rows, and each trial's own parameters."""

    job: Job
    validation: str
    trials: list[dict[str, Any]]

    @classmethod
    def generate(cls, folder: Path, rows: int, files: int, rounds: int, trials: int) -> Self:
        folder.mkdir()
        job = Job(generate(folder / "train", rows, files), rounds)
        validation = generate(folder / "valid", rows // 10, max(files // 10, 1), seed=1 + files)
        grid = [dict(zip(_GRID, values, strict=True)) for values in product(*_GRID.values())]
        return cls(job, validation, list(islice(cycle(grid), trials)))

    @property
    def params(self) -> dict[str, Any]:
        """The parameters that all trials share."""
        return {k: v for k, v in self.job.params.items() if k not in _GRID} | {
            "eval_metric": METRIC
        }


class Outcome(NamedTuple):
    """Each trial's last score on the validation rows, and the best trial's model."""

    values: list[float]
    best: xgboost.Booster


def with_hetero(
    search: Search, address: str, before_trial: Callable[[int], object] = lambda _: None
) -> Outcome:
    trials = search.trials

    def space(trial: Any) -> dict[str, Any]:
        before_trial(trial.number)
        return trials[trial.number]

    @flow(task_runner=HeteroTaskRunner(address=address))
    def hetero() -> Any:
        train, valid = (
            make_dmatrix.submit(read_data.submit(folder), label="label")
            for folder in (search.job.folder, search.validation)
        )
        return tune_xgboost.submit(
            train,
            evals={"valid": valid},
            space=space,
            params=search.params,
            trials=len(trials),
            rounds=search.job.rounds,
            prune=False,
        ).result()

    result = hetero()
    if (finished := result.trials["value"].count()) != len(trials):
        raise RuntimeError(f"Only {finished} of {len(trials)} trials have a score.")
    return Outcome(result.trials["value"].tolist(), result.model.booster)


def in_one_process(search: Search) -> Outcome:
    """Bin once, and run the trials one after another on all the cores."""
    train = binned(search.job.folder)
    evals, values, best = [(binned(search.validation, ref=train), "valid")], [], None
    for params in search.trials:
        history: dict[str, Any] = {}
        options: dict[str, Any] = {"evals": evals, "evals_result": history, "verbose_eval": False}
        booster = xgboost.train(search.params | params, train, search.job.rounds, **options)
        values.append(history["valid"][METRIC][-1])
        if best is None or values[-1] == min(values):
            best = booster
    assert best is not None
    return Outcome(values, best)
