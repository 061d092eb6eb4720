"""Times `Model.predict` against XGBoost's `inplace_predict`, on the same pandas frame.

Both run in this process, on one row and on a million, with and without categorical features. Exits
with 1 if `Model.predict` takes more than 1.5 times as long.
"""

import argparse
import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
import xgboost

from benchmarks.measuring import Samples, Targets, hardware
from prefect_hetero import Model

LIMIT = 1.5
# Numeric features, and categorical ones of 300 values each.
SHAPES = [(4, 0), (8, 3), (50, 0)]


def generate(rows: int, numbers: int, categorical: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    columns = {f"x{at}": random.standard_normal(rows) for at in range(numbers)}
    levels = [f"level {at}" for at in range(300)]
    for at in range(categorical):
        columns[f"c{at}"] = pd.Categorical.from_codes(random.integers(300, size=rows), levels)
    return pd.DataFrame(columns)


def train(sample: pd.DataFrame, rounds: int) -> xgboost.Booster:
    signal = sample["x0"] * sample["x1"] + np.sin(2 * sample["x2"])
    for name in sample.select_dtypes("category"):
        signal += np.sin(sample[name].cat.codes) / 2
    rows = xgboost.DMatrix(sample, signal > 0, enable_categorical=True)
    return xgboost.train({"objective": "binary:logistic", "max_depth": 6}, rows, rounds)


def in_turns(ways: list[Callable[[], object]], repeats: int) -> list[Samples]:
    found = [Samples() for _ in ways]
    for _ in range(repeats):
        for way, samples in zip(ways, found, strict=True):
            start = time.perf_counter()
            way()
            samples.seconds.append(time.perf_counter() - start)
    return found


def compare(booster: xgboost.Booster, frame: pd.DataFrame, repeats: int) -> tuple[float, float]:
    """Return the median seconds of ours and of XGBoost's. Checking the scores warms both up."""
    model = Model(booster)
    ways = [lambda: model.predict(frame), lambda: booster.inplace_predict(frame)]
    np.testing.assert_allclose(ways[0]()["prediction"], ways[1](), atol=1e-6)
    ours, theirs = in_turns(ways, repeats)
    return ours.median, theirs.median


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=100)
    options, targets = parser.parse_args(), Targets()
    print(f"{options.rounds} trees of depth 6, on the CPU. {hardware()}")
    for numbers, categorical in SHAPES:
        frame = generate(options.rows, numbers, categorical)
        booster = train(frame.head(20_000), options.rounds)
        for rows, repeats in ((frame.head(1), 1_000), (frame, 5)):
            ours, theirs = compare(booster, rows, repeats)
            what = f"{len(rows):,} by {numbers} numeric and {categorical} categorical"
            times = f"{1e3 * ours:,.2f} ms against {1e3 * theirs:,.2f} ms"
            targets.at_most(f"{what}, {times}", ours / theirs, LIMIT)
    return int(targets.missed)


if __name__ == "__main__":
    sys.exit(main())
