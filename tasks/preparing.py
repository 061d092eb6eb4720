"""Feature steps for the generated data. They are ordinary Dask dataframe code."""

import dask.dataframe as dd
from prefect import task


@task(tags=["cpu"])
def prepare(frame: dd.DataFrame) -> dd.DataFrame:
    """Drop the rows that are not `ok`, and add one feature."""
    frame = frame[frame["ok"]].drop(columns="ok")
    return frame.assign(x0_x1=frame["x0"] * frame["x1"])
