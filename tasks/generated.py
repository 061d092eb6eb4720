"""A generated data set, for trying things out. It describes nothing real."""

from pathlib import Path

import numpy as np
import pandas as pd


def generate(folder: Path, files: int, rows: int, features: int = 20, seed: int = 0) -> None:
    """Write Parquet files of `rows` rows each: features `x0`, `x1`, ... and a 0/1 `label`.

    One row in a hundred is marked as not `ok`, and one value of `x3` in twenty is missing.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(files):
        random = np.random.default_rng([seed, index])
        x = random.standard_normal((features, rows), dtype="float32")
        score = x[0] * x[1] + np.sin(2 * x[2]) + 0.5 * x[3] + 0.5 * random.standard_normal(rows)
        x[3, random.random(rows) < 0.05] = np.nan
        columns = {f"x{i}": values for i, values in enumerate(x)}
        flags = {"label": (score > 0).astype("int8"), "ok": random.random(rows) > 0.01}
        pd.DataFrame(columns | flags).to_parquet(folder / f"part-{index:04d}.parquet")
