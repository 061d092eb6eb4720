"""The flow that the soak test runs, its data, and the marker files that show its stage."""

import faulthandler
import os
import signal
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost
from prefect import flow, task
from prefect.settings import PREFECT_API_URL, temporary_settings

from benchmarks.job import FEATURES, synthetic_rows
from benchmarks.soak.plan import STAGES, FlowPlan, Unseeded
from prefect_hetero import (
    ExistingCluster,
    HeteroTaskRunner,
    evaluate,
    make_dmatrix,
    predict,
    read_data,
    split_data,
    train_xgboost,
    write_data,
)

ROWS, FILES, ROUNDS = 40_000, 16, 60
PARAMS = {"objective": "reg:squarederror", "max_depth": 6, "max_bin": 32, "eta": 0.2}
# The label does not depend on this feature, so an unseeded step may replace it.
NOISE = FEATURES[-1]
DONE = "done"
# XGBoost shows a metric the rows' weights but not their ids, so each weight encodes an id.
_WEIGHT_STEP = 2.0**-20
_ROW_CODES = np.random.default_rng(0).random(ROWS)


@dataclass(frozen=True)
class Result:
    """What a flow returned, or else its error."""

    error: str = ""
    booster: xgboost.Booster | None = None
    history: dict[str, list[float]] | None = None
    test_rmse: float | None = None


@dataclass(frozen=True)
class Markers:
    """A file for each stage that has begun. It holds the id of the process that runs its task."""

    folder: Path

    def mark(self, stage: str, *_: Any, **__: Any) -> None:
        (self.folder / stage).write_text(str(os.getpid()))

    def began(self, stage: str) -> float | None:
        file = self.folder / stage
        return file.stat().st_mtime if file.exists() else None

    def current(self) -> str | None:
        return next((stage for stage in (DONE, *STAGES[::-1]) if self.began(stage)), None)

    def runs_task(self, pid: int) -> bool:
        return (self.folder / str(self.current())).read_text() == str(pid)


def generate(folder: Path) -> pd.DataFrame:
    """Write the rows as Parquet files, and return them."""
    rows = synthetic_rows(ROWS, 1, len(FEATURES)).assign(id=np.arange(ROWS))
    rows["weight"] = (1 + rows.id * _WEIGHT_STEP).astype("float32")
    folder.mkdir()
    for number, part in rows.groupby(rows.id * FILES // ROWS):
        part.to_parquet(folder / f"part-{number:05}.parquet", index=False)
    return rows


def row_identity(_: Any, matrix: xgboost.DMatrix) -> tuple[str, float]:
    """A metric whose mean over all workers changes if any one row is missing or repeated."""
    ids = np.rint((matrix.get_weight().astype("float64") - 1) / _WEIGHT_STEP).astype(int)
    return "rows", float(_ROW_CODES[ids].mean())


def _sample(part: pd.DataFrame) -> pd.DataFrame:
    return part.sample(frac=1)


def _add_noise(part: pd.DataFrame) -> pd.DataFrame:
    return part.assign(**{NOISE: np.random.default_rng().standard_normal(len(part), "float32")})


@task(tags=["cpu"])
def prepare(frame: dd.DataFrame, shuffles: bool, unseeded: Unseeded | None) -> dd.DataFrame:
    frame = frame.shuffle("id", shuffle_method="p2p") if shuffles else frame
    step = {Unseeded.SAMPLE: _sample, Unseeded.COLUMN: _add_noise}.get(unseeded)
    return frame.map_partitions(step) if step else frame


@task(tags=["cpu"])
def reorder(frame: dd.DataFrame) -> dd.DataFrame:
    return frame.map_partitions(_sample)


@task(tags=["cpu"])
def rejoin(train: dd.DataFrame, test: dd.DataFrame) -> dd.DataFrame:
    return dd.concat([train.assign(is_test=False), test.assign(is_test=True)])


def soak(plan: FlowPlan, source: str, output: str, markers: Markers) -> Result:
    def submit(step: Any, *arguments: Any, stage: str | None = None, **options: Any) -> Any:
        marked = step.with_options()
        if stage:
            marked.on_running(partial(markers.mark, stage))
        if stage == STAGES[-1]:
            marked.on_completion(partial(markers.mark, DONE))
        future = marked.submit(*arguments, **options)
        return future if plan.submits_ahead else future.result()

    def value(given: Any) -> Any:
        return given.result() if plan.submits_ahead else given

    markers.mark("reading")
    frame = submit(read_data, source, files_per_partition=2, stage="reading")
    frame = submit(prepare, frame, plan.shuffles, plan.unseeded)
    train, test = value(submit(split_data, frame, stage="splitting"))
    rows = submit(reorder, train) if plan.unseeded is Unseeded.SAMPLE_TRAIN else train
    columns = {"label": "label", "features": FEATURES, "weight": "weight"}
    matrix = submit(make_dmatrix, rows, **columns, stage="matrix")
    settings = {"params": PARAMS, "rounds": ROUNDS, "metric": row_identity, "checkpoint_rounds": 5}
    model = submit(
        train_xgboost, matrix, **settings, min_workers=plan.min_workers, stage="training"
    )
    metrics = submit(evaluate, model, test, metrics=["rmse"], stage="scoring")
    both = submit(rejoin, train, test, wait_for=[metrics])
    scored = submit(predict, model, both, keep=["id", "is_test", NOISE])
    written = submit(write_data, scored, output, stage="writing")
    model, metrics, _ = map(value, (model, metrics, written))
    return Result("", model.booster, model.history["train"], metrics["rmse"])


def start_process() -> int:
    """Prepare the process that runs the flows, and return its id."""
    faulthandler.register(signal.SIGUSR1)
    return os.getpid()


def run_flow(api: str, address: str, plan: FlowPlan, *arguments: Any) -> Result:
    runner = HeteroTaskRunner(ExistingCluster(address=address, cpu_workers=2, gpu_workers=2))
    try:
        with temporary_settings({PREFECT_API_URL: api}):
            named = flow(name="soak", flow_run_name=f"flow {plan.number}", task_runner=runner)
            return named(lambda: soak(plan, *arguments))()
    except BaseException as error:
        return Result(error="".join(traceback.format_exception(error)))
