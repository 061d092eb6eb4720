"""The job that the training benchmarks run: Parquet files to a binary classifier."""

from argparse import ArgumentParser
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


def size_options(description: str | None, rows: int, rounds: int, repeats: int) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    for name, default in {"rows": rows, "files": 200, "rounds": rounds, "repeats": repeats}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default:,}")
    return parser


def synthetic_rows(rows: int, seed: int, width: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    x = random.standard_normal((width, rows), dtype="float32")
    score = x[0] * x[1] + np.sin(2 * x[2]) + x[3:10].sum(axis=0) / 4 + random.normal(size=rows) / 2
    features = {f"x{index}": column for index, column in enumerate(x)}
    return pd.DataFrame(features | {"label": (score > 0).astype("int8")})


def generate(folder: Path, rows: int, files: int, width: int = len(FEATURES), seed: int = 1) -> str:
    folder.mkdir()
    for number in range(files):
        frame = synthetic_rows(rows // files, seed + number, width)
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
        return train(matrix, job)

    return hetero()


def train(matrix: Any, job: Job) -> xgboost.Booster:
    """Train inside a flow. Like the baselines, this scores no rows between the rounds."""
    model = train_xgboost.submit(matrix, params=job.params, rounds=job.rounds, evals={})
    return model.result().booster
