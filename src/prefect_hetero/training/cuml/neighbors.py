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

from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import moved
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.training.cuml import settings
from prefect_hetero.training.cuml.points import Points, choose_features, on_host, recut
from prefect_hetero.training.cuml.team import Share, Team, team

# cuML merges no more from each worker.
_MOST_NEIGHBORS = 1024

# The distances and the places of some queries' neighbours, on the host.
Found = tuple[Any, Any]


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@builtin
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
    """Return each query's nearest rows of `frame`, by cuML or, with no card, by scikit-learn.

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
    asked = frame if queries is None else as_dask_frame(queries, "find_neighbors")
    k = settings.count("k", k, _MOST_NEIGHBORS)
    most = None if workers is None else settings.count("workers", workers)
    named = [] if id is None else find([id], dtypes_of(frame), "id")
    kept = list(dict.fromkeys(find(keep, dtypes_of(asked), "`keep`")))
    columns = choose_features(frame, features, exclude, [*named, *kept])
    asked_columns = choose_features(asked, columns, ())
    no_ids = on_host(frame._meta[named[0]]) if named else None
    meta = _table([], on_host(asked._meta[kept]), no_ids, k)

    known = Points.of(frame, columns, list(dict.fromkeys(named + kept * (asked is frame))), context)
    if (rows := sum(known.sizes)) < k:
        raise HeteroError(
            f"k is {k:,}, but there are only {rows:,} rows to search among. Lower it, or check "
            "any filter before this step."
        )
    wanted = known if asked is frame else Points.of(asked, asked_columns, kept, context)
    with team(context, "find_neighbors", most) as leased:
        index = known.deal(leased, known.mean, least=k)
        shares = index if wanted is known else wanted.deal(leased, known.mean)
        search = _with_cuml if leased.has_cards else _with_scikit_learn
        found = leased.watch(lambda: search(index, shares, k, leased)) if shares else []
        tables = _tables(found, shares, _ids(known, named[0]) if named else None, wanted, kept, k)
        leased.watch(lambda: wait(tables))
        leased.gather([table for table in tables if table.status != "finished"])
    divisions = asked.divisions if asked.npartitions == len(tables) else None
    result: dd.DataFrame = dd.from_delayed(tables, meta, divisions, verify_meta=False)
    return result


def _with_cuml(index: list[Share], queries: list[Share], k: int, team: Team) -> list[Future[Found]]:
    client = team.context.client
    search = import_module("cuml.dask.neighbors").NearestNeighbors(client=client)
    answers = search.fit(team.stacked(index)).kneighbors(team.stacked(queries), n_neighbors=k)
    distances, places = (client.compute(list(each.to_delayed().ravel())) for each in answers)
    return [
        team.submit(share.home, _to_host, *pair)
        for share, *pair in zip(queries, distances, places, strict=True)
    ]


def _to_host(distances: Any, places: Any) -> Found:
    return moved(distances, False), moved(places, False)


def _with_scikit_learn(
    index: list[Share], queries: list[Share], k: int, team: Team
) -> list[Future[Found]]:
    rows = [share.future for share in index]
    return [team.submit(share.home, _search, rows, share.future, k) for share in queries]


def _search(rows: list[Any], queries: Any, k: int) -> Found:
    search = import_module("sklearn.neighbors").NearestNeighbors(n_neighbors=k)
    found: Found = search.fit(np.concatenate(rows)).kneighbors(queries)
    return found


def _ids(known: Points, column: Hashable) -> Future[Any]:
    with known.packer.entered():
        client = known.packer.client
        kept = client.map(operator.itemgetter("kept"), known.parts, pure=False)
        ids: Future[Any] = client.submit(_column_of, kept, [column], pure=False)
        return ids


def _column_of(frames: list[Any], names: list[Hashable]) -> Any:
    return dd.dispatch.concat([frame[names[0]] for frame in frames], ignore_index=True)


def _tables(
    found: list[Future[Found]],
    shares: list[Share],
    ids: Future[Any] | None,
    wanted: Points,
    kept: list[Hashable],
    k: int,
) -> list[Future[Any]]:
    """Cut the answers as the queries' partitions are cut, and join them to those where they lie."""
    client, tables = wanted.packer.client, []
    layout = recut([share.shape[0] for share in shares], wanted.sizes)
    for part, spans in zip(wanted.parts, layout, strict=True):
        cuts = [
            client.submit(_cut, found[at], start, stop, pure=False) for at, start, stop in spans
        ]
        with wanted.packer.entered():
            tables.append(client.submit(_answers, cuts, part, kept, ids, k, pure=False))
    return tables


def _cut(found: Found, start: int, stop: int) -> Found:
    return found[0][start:stop], found[1][start:stop]


def _answers(cuts: list[Found], part: Any, kept: list[Hashable], ids: Any, k: int) -> pd.DataFrame:
    return _table(cuts, part["kept"][kept], ids, k)


def _table(cuts: list[Found], kept: pd.DataFrame, ids: Any, k: int) -> pd.DataFrame:
    distances = np.concatenate([np.empty((0, k)), *(cut[0] for cut in cuts)], dtype="float32")
    places = np.concatenate([np.empty((0, k), "int64"), *(cut[1] for cut in cuts)])
    made = {
        f"neighbor_{at}": each if ids is None else ids.array.take(each)
        for at, each in enumerate(places.T)
    }
    made |= {f"distance_{at}": each for at, each in enumerate(distances.T)}
    if repeated := made.keys() & set(kept.columns):
        raise HeteroError(
            f"The result would have two columns named {listed(sorted(repeated))}. Rename the one "
            "in the data first."
        )
    return pd.DataFrame({name: kept[name].array for name in kept} | made, kept.index)
