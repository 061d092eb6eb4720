"""Finds nearest neighbours on the GPU pool."""

import operator
from collections.abc import Hashable, Iterable
from importlib import import_module
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Future, wait
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import moved
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.dataset.ordered import pack_in_order
from prefect_hetero.dataset.packing import as_pandas
from prefect_hetero.dataset.partitions import Partition, repartition_spans
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import PlacementContext, require_context
from prefect_hetero.training.cuml import settings
from prefect_hetero.training.cuml.fitting import (
    Chunk,
    as_dask_array,
    centred_chunks,
    choose_features,
    leased_group,
    supervise,
)
from prefect_hetero.training.worker_group import WorkerGroup

# cuML cannot merge more neighbours than this from each worker.
_MAX_NEIGHBORS = 1024

# The distances and the row positions of some queries' neighbours, in host memory.
Neighbors = tuple[Any, Any]


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@Builtin(computes_once=True)
def find_neighbors(
    frame: Any,
    queries: Any = None,
    *,
    k: int = 5,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    id: Hashable | None = None,
    keep: Iterable[Hashable] = (),
    workers: int | None = None,
) -> dd.DataFrame:
    """Return each query's nearest rows of `frame`, by cuML or, with no GPU, by scikit-learn.

    The result has the `keep` columns, then `neighbor_0`, `neighbor_1`, ... and the Euclidean
    `distance_0`, `distance_1`, ..., nearest first, row for row with the queries.

    Args:
        frame: The rows to search among.
        queries: The rows to find neighbours for. By default `frame`, so each row finds itself too.
        k: How many neighbours to find.
        features: The columns to measure distances in. By default all but `id` and `keep`.
        exclude: Columns that are not features.
        id: The column of `frame` that names a neighbour. By default its position does, from 0.
        keep: Columns of the queries to copy into the result.
        workers: The most GPU workers to take. By default all.
    """
    context, frame = require_context("find_neighbors"), as_dask_frame(frame, "find_neighbors")
    query_frame = frame if queries is None else as_dask_frame(queries, "find_neighbors")
    k = settings.count("k", k, _MAX_NEIGHBORS)
    max_workers = None if workers is None else settings.count("workers", workers)
    id_columns = [] if id is None else find([id], dtypes_of(frame), "id")
    kept = list(dict.fromkeys(find(keep, dtypes_of(query_frame), "`keep`")))
    columns = choose_features(frame, features, exclude, [*id_columns, *kept])
    query_columns = choose_features(query_frame, columns, ())
    no_ids = as_pandas(meta_of(frame)[id_columns[0]]) if id_columns else None
    meta = _result_frame([], as_pandas(meta_of(query_frame)[kept]), no_ids, k)

    carried = list(dict.fromkeys(id_columns + kept if query_frame is frame else id_columns))
    index = pack_in_order(frame, columns, context, carried)
    if (rows := index.statistics.rows) < k:
        raise HeteroError(
            f"k is {k:,}, but there are only {rows:,} rows to search among. Lower it, or check "
            "any filter before this step."
        )
    query_set = (
        index if query_frame is frame else pack_in_order(query_frame, query_columns, context, kept)
    )
    origin = index.statistics.feature_means
    with leased_group(context, "find_neighbors", max_workers) as group:
        indexed = centred_chunks(index, group, origin, min_rows=k)
        chunks = indexed if query_set is index else centred_chunks(query_set, group, origin)
        search = _with_cuml if group.has_gpus else _with_scikit_learn
        found = supervise(group, lambda: search(indexed, chunks, k, group)) if chunks else []
        ids = _ids(index, id_columns[0], context) if id_columns else None
        tables = _result_partitions(found, chunks, ids, query_set, kept, k, context)
        supervise(group, lambda: wait(tables))
        failed = [table for table in tables if table.status != "finished"]
        supervise(group, lambda: context.client.gather(failed))
    divisions = query_frame.divisions if query_frame.npartitions == len(tables) else None
    result: dd.DataFrame = dd.from_delayed(tables, meta, divisions, verify_meta=False)
    return result


def _with_cuml(
    index: list[Chunk], queries: list[Chunk], k: int, group: WorkerGroup
) -> list[Future[Neighbors]]:
    client = group.context.client
    search = import_module("cuml.dask.neighbors").NearestNeighbors(client=client)
    fitted = search.fit(as_dask_array(index, group))
    answers = fitted.kneighbors(as_dask_array(queries, group), n_neighbors=k)
    distances, positions = (client.compute(list(each.to_delayed().ravel())) for each in answers)
    return [
        group.submit(chunk.worker, _to_host, *pair)
        for chunk, *pair in zip(queries, distances, positions, strict=True)
    ]


def _to_host(distances: Any, positions: Any) -> Neighbors:
    return moved(distances, False), moved(positions, False)


def _with_scikit_learn(
    index: list[Chunk], queries: list[Chunk], k: int, group: WorkerGroup
) -> list[Future[Neighbors]]:
    rows = [chunk.future for chunk in index]
    return [group.submit(chunk.worker, _search, rows, chunk.future, k) for chunk in queries]


def _search(rows: list[Any], queries: Any, k: int) -> Neighbors:
    search = import_module("sklearn.neighbors").NearestNeighbors(n_neighbors=k)
    found: Neighbors = search.fit(np.concatenate(rows)).kneighbors(queries)
    return found


def _ids(index: Dataset, column: Hashable, context: PlacementContext) -> Future[Any]:
    with index.local_context(context).entered():
        kept = context.client.map(operator.itemgetter("kept"), index.futures, pure=False)
        ids: Future[Any] = context.client.submit(_column_of, kept, [column], pure=False)
        return ids


def _column_of(frames: list[Any], names: list[Hashable]) -> Any:
    return dd.dispatch.concat([frame[names[0]] for frame in frames], ignore_index=True)


def _result_partitions(
    found: list[Future[Neighbors]],
    chunks: list[Chunk],
    ids: Future[Any] | None,
    queries: Dataset,
    kept: list[Hashable],
    k: int,
    context: PlacementContext,
) -> list[Future[pd.DataFrame]]:
    """Partition the results as the queries are, and add the kept columns where those are held."""
    client, tables = context.client, []
    sizes = [ref.rows for ref in queries.partitions]
    layout = repartition_spans([chunk.shape[0] for chunk in chunks], sizes)
    for partition, spans in zip(queries.futures, layout, strict=True):
        slices = [
            client.submit(_slice, found[i], start, stop, pure=False) for i, start, stop in spans
        ]
        with queries.local_context(context).entered():
            tables.append(client.submit(_neighbors, slices, partition, kept, ids, k, pure=False))
    return tables


def _slice(found: Neighbors, start: int, stop: int) -> Neighbors:
    return found[0][start:stop], found[1][start:stop]


def _neighbors(
    slices: list[Neighbors],
    partition: Partition,
    kept: list[Hashable],
    ids: pd.Series | None,
    k: int,
) -> pd.DataFrame:
    return _result_frame(slices, partition["kept"][kept], ids, k)


def _result_frame(
    slices: list[Neighbors], kept: pd.DataFrame, ids: pd.Series | None, k: int
) -> pd.DataFrame:
    distances = np.concatenate([np.empty((0, k)), *(each[0] for each in slices)], dtype="float32")
    positions = np.concatenate([np.empty((0, k), "int64"), *(each[1] for each in slices)])
    columns = {
        f"neighbor_{at}": each if ids is None else ids.array.take(each)
        for at, each in enumerate(positions.T)
    }
    columns |= {f"distance_{at}": each for at, each in enumerate(distances.T)}
    if repeated := columns.keys() & set(kept.columns):
        raise HeteroError(
            f"The result would have two columns named {listed(sorted(repeated))}. Rename the one "
            "in the data first."
        )
    return pd.DataFrame({name: kept[name].array for name in kept} | columns, kept.index)
