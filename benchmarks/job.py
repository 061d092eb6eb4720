"""The job that the training benchmarks run: Parquet files to a binary classifier."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from prefect import flow

from prefect_hetero import HeteroTaskRunner, make_dmatrix, read_data, train_xgboost
from prefect_hetero.clusters.gpus import current_gpu

FEATURES = [f"x{index}" for index in range(50)]


@dataclass(frozen=True)
class Job:
    folder: str
    rounds: int

    @property
    def params(self) -> dict[str, Any]:
        device = "cuda" if current_gpu() else "cpu"
        return {"objective": "binary:logistic", "max_depth": 8, "device": device}


def synthetic_rows(rows: int, seed: int, width: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    x = random.standard_normal((width, rows), dtype="float32")
    score = x[0] * x[1] + np.sin(2 * x[2]) + x[3:10].sum(axis=0) / 4 + random.normal(size=rows) / 2
    features = {f"x{index}": column for index, column in enumerate(x)}
    return pd.DataFrame(features | {"label": (score > 0).astype("int8")})


def generate(folder: Path, rows: int, files: int, width: int = len(FEATURES)) -> str:
    folder.mkdir()
    for number in range(files):
        frame = synthetic_rows(rows // files, 1 + number, width)
        frame.to_parquet(folder / f"part-{number:05}.parquet", use_dictionary=False)
    return str(folder)


def auc(booster: xgboost.Booster) -> float:
    """Score a model on rows that none of the files holds."""
    rows = synthetic_rows(100_000, 0, max(booster.num_features(), len(FEATURES)))
    scorer = booster.copy()
    scorer.set_param({"device": "cpu", "eval_metric": "auc"})
    names = booster.feature_names
    matrix = xgboost.DMatrix(rows[names or FEATURES].to_numpy(), rows.label, feature_names=names)
    return float(scorer.eval(matrix).rpartition(":")[2])


def with_hetero(job: Job, address: str, external: bool | None = None) -> xgboost.Booster:
    @flow(task_runner=HeteroTaskRunner(address=address))
    def hetero() -> xgboost.Booster:
        frame = read_data.submit(job.folder)
        matrix = make_dmatrix.submit(frame, label="label", external_memory=external)
        return train_xgboost.submit(matrix, params=job.params, rounds=job.rounds).result().booster

    return hetero()
