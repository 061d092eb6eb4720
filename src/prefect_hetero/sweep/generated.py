"""Generated rows to time, written by the CPU workers."""

from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.writing import write_data
from prefect_hetero.training.cuml.points import even

LABEL = "label"
_FILE_VALUES = 2**22


@task(tags=["cpu"], cache_policy=NO_CACHE, persist_result=False)
def generate_rows(path: str, rows: int, features: int, seed: int, **options: Any) -> None:
    """Write a folder of normally distributed features, and a label of 0 and 1 that follows them."""
    sizes = even(rows, min(-(-rows * features // _FILE_VALUES), rows))
    files = [(size, features, seed, number) for number, size in enumerate(sizes)]
    frame = dd.from_map(_file, files, meta=_file((0, features, seed, 0)))
    write_data.fn(frame, path, overwrite=True, **options)


def _file(plan: tuple[int, int, int, int]) -> pd.DataFrame:
    rows, features, *seed = plan
    random = np.random.default_rng(seed)
    x = random.standard_normal((features, rows), dtype="float32")
    score = np.sin(2 * x[0]) + x[-1] * x[features // 2] + 0.5 * random.standard_normal(rows)
    columns = {f"x{index}": values for index, values in enumerate(x)}
    return pd.DataFrame({**columns, LABEL: (score > 0).astype("int8")})
