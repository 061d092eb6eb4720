"""Feature steps for the generated data. They are ordinary Dask dataframe code."""

import dask.dataframe as dd
from prefect import task


@task(tags=["cpu"])
def prepare(frame: dd.DataFrame, training: bool = True) -> dd.DataFrame:
    """Drop the rows that are not `ok`, and add one feature.

    Args:
        frame: The rows as they were read.
        training: Whether the rows have labels. `predict_flow` passes False.
    """
    usable = frame["ok"] & frame["label"].notnull() if training else frame["ok"]
    frame = frame[usable].drop(columns="ok")
    return frame.assign(x0_x1=frame["x0"] * frame["x1"])
