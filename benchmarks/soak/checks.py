"""Checks of a finished flow. Each returns a sentence for each thing that is wrong."""

import json
import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import xgboost
from distributed import Client, Scheduler
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from benchmarks.job import FEATURES, auc
from benchmarks.soak.bystander import PREFIX
from benchmarks.soak.pipeline import NOISE, PARAMS, ROUNDS, ROWS, Result, row_identity
from benchmarks.soak.plan import FlowPlan, Unseeded
from tests.failures.helpers import leftovers

# When the trees find the product of x0 and x1 is a matter of chance. In one process too, that
# moves the AUC by about 0.01 either way. A model that never finds it is worse by 0.1.
AUC_TOLERANCE = 0.025


def _matrix(rows: pd.DataFrame) -> xgboost.DMatrix:
    return xgboost.DMatrix(rows[FEATURES], rows.label, weight=rows.weight, nthread=1)


@dataclass
class ModelCheck:
    """Compares each flow's model and output with the source rows, in this process."""

    source: pd.DataFrame
    aucs: list[float] = field(default_factory=list)
    # The test rows of the first flow with no unseeded step, with and without a shuffle.
    _splits: dict[bool, set[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        samples = (_matrix(self.source.sample(frac=0.8, random_state=n)) for n in range(5))
        models = (xgboost.train(PARAMS | {"nthread": 1}, each, ROUNDS) for each in samples)
        self.usual_auc = statistics.mean(map(auc, models))

    def problems(self, plan: FlowPlan, result: Result, output: Path) -> Iterator[str]:
        written = pd.read_parquet(output).sort_values("id", ignore_index=True)
        if not written.id.equals(self.source.id):
            yield f"{len(written):,} rows were written, with {written.id.nunique():,} distinct ids."
            return
        rows = self.source
        if plan.unseeded is Unseeded.COLUMN:
            rows = rows.assign(**{NOISE: written[NOISE]})
        test_ids = set(written.id[written.is_test])
        if abs(len(test_ids) / ROWS - 0.2) > 0.01:
            yield f"The split has {len(test_ids):,} test rows."
        if not plan.unseeded and self._splits.setdefault(plan.shuffles, test_ids) != test_ids:
            yield "The test rows are not those of the flow with no fault."
        booster = result.booster
        booster.set_param({"nthread": 1})
        expected = booster.predict(_matrix(rows))
        if wrong := (~np.isclose(written.prediction, expected, atol=1e-6)).sum():
            yield f"{wrong:,} written predictions are not the model's for their rows."
        rmse = np.sqrt(np.mean((expected - rows.label)[written.is_test] ** 2))
        if not np.isclose(result.test_rmse, rmse, rtol=1e-6):
            yield f"`evaluate` gave {result.test_rmse}, but the test rows give {rmse}."
        yield from _training_problems(result, _matrix(rows[~written.is_test]))
        self.aucs.append(auc(booster))
        if abs(self.aucs[-1] - self.usual_auc) > AUC_TOLERANCE:
            yield f"The AUC is {self.aucs[-1]:.4f}, and {self.usual_auc:.4f} in one process."


def _training_problems(result: Result, train: xgboost.DMatrix) -> Iterator[str]:
    booster, history = result.booster, result.history
    if (lengths := {booster.num_boosted_rounds(), *map(len, history.values())}) != {ROUNDS}:
        yield f"The model and its history have {lengths} rounds."
        return
    if wrong := _differing(history["rows"], row_identity(None, train)[1], 1e-12):
        yield f"The rounds {wrong} ran on other rows than the training half."
    # This keeps each tree's splits, and fits its leaves anew to the rows that it should have had.
    refresh = {"process_type": "update", "updater": "refresh", "nthread": 1}
    replayed: dict[str, dict[str, list[float]]] = {}
    watch = {"evals": [(train, "train")], "evals_result": replayed, "verbose_eval": False}
    # XGBoost warns of any updater that is chosen by hand.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        again = xgboost.train(PARAMS | refresh, train, ROUNDS, xgb_model=booster.copy(), **watch)
    if wrong := _differing(history["rmse"], replayed["train"]["rmse"], 1e-5):
        yield f"In the rounds {wrong}, the history is not that of the training half."
    pairs = zip(_nodes(booster), _nodes(again), strict=True)
    if wrong := [n for n, (own, refit) in enumerate(pairs) if _differing(own, refit, 1e-4)]:
        yield f"The leaves of the trees {wrong} do not fit the training half."


def _differing(found: list[float], expected: float | list[float], tolerance: float) -> list[int]:
    return np.flatnonzero(~np.isclose(found, expected, rtol=0, atol=tolerance)).tolist()


def _nodes(booster: xgboost.Booster) -> list[list[float]]:
    """Return the threshold of each split and the value of each leaf, by tree."""
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    return [tree["split_conditions"] for tree in model["trees"]]


def left_behind(client: Client, outputs: Path) -> set[str]:
    """Name what the cluster still holds for any flow, and the hidden files among their outputs."""
    held = leftovers(SimpleNamespace(client=client))
    names = {f"{kind}: {name}" for kind, names in held.items() for name in names}
    files = {f"file: {path.relative_to(outputs)}" for path in outputs.rglob(".*")}
    return {name for name in names if PREFIX not in name} | files


def unfinished_tasks(dask_scheduler: Scheduler) -> list[str]:
    """Describe each task that has yet to end, and what it waits for."""
    return [
        f"    {ts} on {ts.worker_restrictions or 'any worker'}, after {ts.waiting_on or 'nothing'}"
        for ts in dask_scheduler.tasks.values()
        if ts.state not in ("memory", "released", "erred")
    ]


def wrong_states(plan: FlowPlan, result: Result) -> list[str]:
    """Name the flow run and those of its task runs whose state in Prefect is not the true one."""
    named = FlowRunFilter(name={"any_": [f"flow {plan.number}"]})
    with get_client(sync_client=True) as api:
        runs = api.read_flow_runs(flow_run_filter=named)
        tasks = api.read_task_runs(flow_run_filter=named)
    # After a failure, Prefect leaves the tasks that depend on it in the state NotReady.
    allowed = {"Completed"}
    if result.error:
        allowed |= {"Failed", "Crashed", "Cancelled", "NotReady"}
    return [f"{r.name} is {r.state_name}" for r in (*runs, *tasks) if r.state_name not in allowed]
