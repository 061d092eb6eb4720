"""Splits a frame's rows at random, by time or by class, with the same result on every cluster.

The rows are chosen once, and `split_choices` keeps that choice for partitions that are computed
again.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import dask
import dask.dataframe as dd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find
from prefect_hetero.data.hashing import hash_values
from prefect_hetero.data.split_at_random import (
    choose_by_chance,
    choose_exactly,
    draw,
    identify_by_content,
)
from prefect_hetero.data.split_by_class import choose_per_class, classes_of
from prefect_hetero.data.split_by_time import choose_latest
from prefect_hetero.data.split_choices import (
    Checksum,
    Choice,
    checksum_of,
    on_host,
    sort_rows,
    split_partition,
)
from prefect_hetero.data.times import times_of
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pinning import is_repeatable

_NOT_A_FRAME: dict[str, Any] = {"meta": (None, object), "enforce_metadata": False}


@task(cache_policy=NO_CACHE, persist_result=False)
@Builtin(computes_once=True)
def split_data(
    frame: Any,
    *,
    test: float = 0.2,
    seed: int = 0,
    group: Hashable | None = None,
    time: Hashable | None = None,
    stratify: Hashable | None = None,
) -> tuple[dd.DataFrame, dd.DataFrame]:
    """Return a training frame and a test frame, with each row in exactly one of them.

    The split depends on the rows and the seed, and not on the partitions or the workers. Both
    frames keep the rows' index and order. They are computed now and held by the workers, so that
    the data is read once. If a worker is lost, they get the same rows again, or fail because a
    step before the split is not deterministic.

    Args:
        frame: The rows to split.
        test: The share of the rows, or of the groups, that goes into the test frame.
        seed: Another seed gives another split.
        group: A column, such as a query or a customer, whose equal values stay together.
        time: A column of timestamps, dates, numbers or ISO 8601 text. The latest rows go into the
            test frame, and rows with equal times stay together. `seed` has no effect.
        stratify: A column, such as the label, each of whose classes gives the share `test` of its
            rows, to the nearest row. Pass only one of `group`, `time` and `stratify`.
    """
    if not (isinstance(test, Real) and 0 < test < 1):
        raise HeteroError(f"`test` must be a share between 0 and 1, such as 0.2, not {test!r}.")
    if not isinstance(seed, Integral):
        raise HeteroError(f"`seed` must be a whole number, not {seed!r}.")
    given = InPlace.of(as_dask_frame(frame, "split_data"))
    frame = given.frame
    role, column = _deciding_column(frame, group=group, time=time, stratify=stratify)
    by = None if role == "group" else column
    same_columns = {"meta": meta_of(frame), "enforce_metadata": False}
    workers = _workers()
    with given.computing():
        # Persisting a bare Parquet read merges its partitions, but keeps the old `npartitions`.
        held = frame.map_partitions(_identity, **same_columns).persist()
        choices = _choose(held, test, seed, role, column, is_repeatable(frame.expr))
        if not workers <= _workers():
            _verify_from_source(frame, choices)
        each_choice = dd.from_map(_identity, choices, label="split_choice", **_NOT_A_FRAME)
        pairs = held.map_partitions(
            functools.partial(split_partition, by=by),
            each_choice,
            token="split_data",
            **_NOT_A_FRAME,
        ).persist()
        halves = [
            pairs.map_partitions(operator.itemgetter(side), token=name, **same_columns).persist()
            for side, name in enumerate(("split_train", "split_test"))
        ]
    train, held_out = map(given.result, halves)
    return train, held_out


def _deciding_column(frame: Any, **roles: Hashable | None) -> tuple[str | None, Hashable | None]:
    """Return which of these arguments was given, if any, and the frame's own name for it."""
    given = {role: name for role, name in roles.items() if name is not None}
    if not given:
        return None, None
    if len(given) > 1:
        raise HeteroError(
            f"`split_data` takes only one of `group`, `time` and `stratify`, but was given "
            f"`{'` and `'.join(given)}`. Each decides alone which rows are test rows, so leave all "
            "but one out."
        )
    ((role, name),) = given.items()
    columns = list(dtypes_of(frame))
    if role != "group":
        if not isinstance(name, Hashable) or isinstance(name, bool):
            found = repr(name) if isinstance(name, bool) else f"a {type(name).__name__}"
            raise HeteroError(
                f"`{role}` must be the name of one column, not {found}. To use several columns, "
                "combine them into one first."
            )
        if meta_of(frame).index.name is not None:
            columns.insert(0, meta_of(frame).index.name)
    return role, find([name], columns, role)[0]


@dataclass(frozen=True)
class _Keys:
    """What the choice needs from a partition, with its rows in the order of `sort_rows`.

    Attributes:
        rows: Each row's position, hash or group, from which its draw is made.
        column: The `Times` or `Classes` of the rows, for a split by those.
    """

    checksum: Checksum
    rows: Any = None
    column: Any = None


def _choose(
    held: dd.DataFrame,
    test: float,
    seed: int,
    role: str | None,
    column: Hashable | None,
    keeps_order: bool,
) -> list[Choice]:
    keys_of = functools.partial(_row_keys, role=role, name=column, by_position=keeps_order)
    keys = held.map_partitions(keys_of, token="split_keys", **_NOT_A_FRAME).persist().to_delayed()
    checksums = dask.compute(*(each.checksum for each in keys))
    keys = list(map(dask.delayed(_verified), keys, checksums))
    rows, columns = [each.rows for each in keys], [each.column for each in keys]
    *starts, count = itertools.accumulate((each.rows for each in checksums), initial=0)
    if role in ("time", "stratify") and not count:
        raise HeteroError(
            f"There are no rows to split by {column!r}. Check the filters before `split_data`."
        )
    if role == "time":
        masks = choose_latest(columns, count, float(test), column)
    elif role == "stratify":
        if keeps_order:
            identities = list(map(operator.add, rows, starts))
        else:
            identities = identify_by_content(rows, count)
        draws = [dask.delayed(draw)(each, seed) for each in identities]
        masks = choose_per_class(columns, draws, float(test), column)
    elif role is None and keeps_order:
        choose = dask.delayed(functools.partial(choose_exactly, count=count, test=test, seed=seed))
        masks = list(map(choose, map(operator.add, rows, starts)))
    else:
        identities = rows if role == "group" else identify_by_content(rows, count)
        masks = [dask.delayed(choose_by_chance)(each, test, seed) for each in identities]
    return list(dask.compute(*map(dask.delayed(Choice.of), checksums, masks)))


def _row_keys(partition: Any, role: str | None, name: Hashable, by_position: bool) -> _Keys:
    rows = on_host(partition)
    hashes, order = sort_rows(rows, None if role == "group" else name)
    checksum, own = Checksum.of(hashes), order if by_position else hashes
    if role is None:
        return _Keys(checksum, own)
    if role == "group":
        return _Keys(checksum, hash_values(rows[name], name, "group")[order])
    column = (rows[name] if name in rows.columns else rows.index.to_series()).iloc[order]
    if role == "time":
        return _Keys(checksum, column=times_of(column, name))
    return _Keys(checksum, own, classes_of(column, name))


def _verified(keys: _Keys, checksum: Checksum) -> _Keys:
    checksum.verify(keys.checksum)
    return keys


def _workers() -> set[str]:
    context = current_context()
    return {worker.address for worker in context.workers()} if context else set()


def _verify_from_source(frame: dd.DataFrame, choices: Sequence[Choice]) -> None:
    """Compute all partitions once more, because a worker was lost before they were first seen.

    If they share a step, such as a shuffle, some may come from its first run and some from its
    second. No single partition would show that.
    """
    again = frame.map_partitions(checksum_of, token="split_checksum", **_NOT_A_FRAME).persist()
    for choice, found in zip(choices, dask.compute(*again.to_delayed()), strict=True):
        choice.checksum.verify(found)


def _identity(value: Any) -> Any:
    return value
