"""The task that reads files as a lazy Dask dataframe."""

import os
from typing import Any

import dask.dataframe as dd
import pandas as pd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.scope import current_scope
from prefect_hetero.storage.stores import Store, is_local


def _read(url: str, store: Store, options: dict[str, Any], columns: Any = None) -> pd.DataFrame:
    fs, path = store.open(url)
    with fs.open(path) as file:
        if file.read(4) == b"PAR1":
            return pd.read_parquet(file, columns=columns)
        file.seek(0)
        line = file.readline().decode()
        file.seek(0)
        sep = options.get("sep") or ("\t" if "\t" in line else ",")
        frame = pd.read_csv(file, sep=sep, header=None if line[0].isdigit() else 0)
    frame = frame.rename(columns=str)
    return frame if columns is None else frame[columns]


@task(tags=["cpu"], cache_policy=NO_CACHE, persist_result=False)
def read_data(
    path: Any,
    *,
    storage: Any = None,
    storage_options: Any = None,
    columns: Any = None,
    **options: Any,
) -> Any:
    """Read Parquet or CSV files as a lazy Dask dataframe."""
    store, scope, urls = Store(storage, storage_options), current_scope(), []
    for url in map(os.fspath, path if isinstance(path, list) else [path]):
        url = os.path.join(scope.folder if scope else os.getcwd(), url) if is_local(url) else url
        fs, inner = store.open(url)
        found = fs.find(inner) if fs.isdir(inner) else fs.glob(inner)
        urls += [fs.unstrip_protocol(name) for name in sorted(found)]
    if not urls:
        raise HeteroError(f"No file matches {path}.")
    meta = _read(urls[0], store, options).iloc[:0]
    frame = dd.from_map(_read, urls, args=[store, options], meta=meta, enforce_metadata=False)
    return frame if columns is None else frame[columns]
