"""The task that writes a frame to files."""

import os
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.placement.scope import current_scope


@task(tags=["cpu"], cache_policy=NO_CACHE, persist_result=False)
def write_data(
    frame: Any, path: Any, *, format: str | None = None, overwrite: bool = False, **options: Any
) -> str:
    """Write a frame as Parquet or CSV, and return the path written."""
    scope = current_scope()
    path = os.path.join(scope.folder if scope else os.getcwd(), path)
    if format == "csv" or path.endswith(".csv"):
        frame.to_csv(path, single_file=True, index=False)
    else:
        frame.to_parquet(path, write_index=False, overwrite=overwrite)
    return str(path)
