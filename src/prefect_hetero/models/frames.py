"""What our tasks accept as a dataframe."""

from typing import Any

import dask.dataframe as dd
from dask.utils import is_dataframe_like

from prefect_hetero.errors import HeteroError


def as_dask_frame(frame: Any, taker: str) -> dd.DataFrame:
    if isinstance(frame, dd.DataFrame):
        return frame
    if is_dataframe_like(frame):
        whole: dd.DataFrame = dd.from_pandas(frame, npartitions=1, sort=False)
        return whole
    raise HeteroError(
        f"{taker} needs a dataframe, but was given a {type(frame).__name__}. "
        "`read_data` makes one from files."
    )
