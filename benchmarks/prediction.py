"""Times `predict` against `xgboost.dask.inplace_predict`, on the same workers and generated rows.

Both score a frame that the workers already hold, and sum the predictions. Each is timed inside one
task, in turns, from the call to the sum. Exits with 1 if `predict` is the slower.
"""

import argparse
import os
import statistics
import sys
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost
from distributed import get_client, wait
from prefect import flow, task
from xgboost import dask as xgboost_dask

from benchmarks.measuring import why_unmeasured
from prefect_hetero import HeteroTaskRunner, LocalMixedCluster, predict
from prefect_hetero.clusters.gpus import current_gpu

OURS, THEIRS = "predict", "xgboost.dask.inplace_predict"


def generate(seed: int, rows: int, width: int) -> pd.DataFrame:
    values = np.random.default_rng(seed).standard_normal((width, rows), dtype="float32")
    return pd.DataFrame({f"x{at}": column for at, column in enumerate(values)})


@task
def time_both(booster: xgboost.Booster, options: argparse.Namespace) -> dict[str, list[float]]:
    each = options.rows // options.partitions
    frame = dd.from_map(generate, range(options.partitions), args=(each, options.columns))
    theirs = booster.copy()
    if options.pool == "gpu" and current_gpu():
        import dask_cudf  # noqa: F401

        frame = frame.to_backend("cudf")
        theirs.set_param({"device": "cuda"})
    wait(frame := frame.persist())
    ways = {
        OURS: lambda: predict.fn(booster, frame)["prediction"],
        THEIRS: lambda: xgboost_dask.inplace_predict(get_client(), theirs, frame),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    totals = []
    for turn in range(options.repeats + 1):
        # A model that no worker has seen, so that each turn pays for sending and loading it.
        for each_booster in (booster, theirs):
            each_booster.set_attr(turn=str(turn))
        for name, way in ways.items():
            start = time.perf_counter()
            totals.append(float(way().sum().compute()))
            seconds[name].append(time.perf_counter() - start)
    np.testing.assert_allclose(totals, totals[0], rtol=1e-4)
    # The first turn warms the workers up.
    return {name: samples[1:] for name, samples in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--partitions", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pool", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()

    sample = generate(options.partitions, 20_000, options.columns)
    label = sample["x0"] * sample["x1"] + np.sin(2 * sample["x2"]) > 0
    params = {"objective": "binary:logistic", "max_depth": 8}
    booster = xgboost.train(params, xgboost.DMatrix(sample, label), options.rounds)

    @flow(task_runner=HeteroTaskRunner(LocalMixedCluster()))
    def prediction_benchmark() -> dict[str, list[float]]:
        return time_both.with_options(tags=[options.pool]).submit(booster, options).result()

    seconds = prediction_benchmark()
    used = current_gpu() if options.pool == "gpu" else None
    print(
        f"{options.rows:,} generated rows by {options.columns}, {options.rounds} trees of depth 8, "
        f"on the {options.pool} pool ({used.name if used else f'no GPU, {os.cpu_count()} cores'})"
    )
    if reason := why_unmeasured():
        print(f"Both gave the same sum. Their times are {reason}.")
        return 0
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    for name, samples in seconds.items():
        print(f"{name:30} {medians[name]:6.2f} s  ({min(samples):.2f} to {max(samples):.2f})")
    print(f"Ratio: {medians[OURS] / medians[THEIRS]:.2f} (target: at most 1)")
    return int(medians[OURS] > medians[THEIRS])


if __name__ == "__main__":
    sys.exit(main())
