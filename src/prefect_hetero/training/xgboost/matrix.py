"""Builds a training matrix on the GPU pool."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from xgboost.dask import DaskDMatrix

from prefect_hetero._compat.provenance import bookkeeping_columns
from prefect_hetero.clusters.adaptive.policy import COLLECTIVE_TASK_NAME
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, listed
from prefect_hetero.dataset import assignment, capacity, packing, partitions
from prefect_hetero.dataset.memory import memory_of
from prefect_hetero.dataset.partitions import LABEL, Facts
from prefect_hetero.dataset.pieces import HeteroDMatrix, Piece, bind, conformed
from prefect_hetero.dataset.scatter import Feed
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import unconverted
from prefect_hetero.models import categories
from prefect_hetero.models.columns import Columns, choose_columns
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.placement.pinning import unpin
from prefect_hetero.training.worker_group import Crew, muster, wait_for_pool

# A text feature with this many values, most of them in one row alone, names rows.
_MANY_CATEGORIES = 100


@task(name=COLLECTIVE_TASK_NAME, tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
@builtin
def make_dmatrix(
    frame: Any,
    *,
    label: Hashable,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    weight: Hashable | None = None,
    group: Hashable | None = None,
    base_margin: Hashable | Sequence[Hashable] | None = None,
    ref: DaskDMatrix | None = None,
    external_memory: bool | None = None,
) -> DaskDMatrix:
    """Pack a dataframe into float32 on the CPU workers, and deal its rows over the GPU workers.

    Args:
        frame: A Dask dataframe of pandas or cuDF partitions. A cuDF one is packed on its GPUs.
        label: The column to predict. Text or categories in it are classes.
        features: The columns to predict from. By default all others, except for partition keys
            and the file name column. Those of text or categories are categorical features.
        exclude: Columns that are not features.
        weight: The column of row weights.
        group: For ranking, the column that names each row's query. The rows need not be sorted.
        base_margin: The column of raw scores that boosting starts from, or one for each class.
        ref: A matrix whose features and categories this one is to share. Only a validation set
            for `xgboost.dask.train` needs it: `train_xgboost` sees to that itself.
        external_memory: Whether training keeps even the binned rows off the GPUs, which is
            slower. By default it does if they would not fit there. Ranking cannot.
    """
    context = require_context("make_dmatrix")
    frame, maker = unpin(as_dask_frame(frame, "make_dmatrix"))
    dtypes, bookkeeping = dtypes_of(frame), bookkeeping_columns(frame)
    columns = choose_columns(
        dtypes, label, features, exclude, weight, group, base_margin, bookkeeping
    )
    if ref is not None and not isinstance(ref, HeteroDMatrix):
        raise HeteroError(f"`ref` must come from `make_dmatrix`, but is a {type(ref).__name__}.")
    if group is not None:
        if external_memory:
            raise HeteroError("Ranking needs a worker's queries in memory. Drop external_memory.")
        external_memory = False
    crew = muster(context, wait_for_pool(context, "make_dmatrix"))
    packer = context.on_behalf_of(maker) if maker else context
    memory = list(memory_of(crew, context).values())

    with (
        ProgressReporter(context, "Reading and packing", frame.npartitions) as meter,
        _explaining_memory(),
    ):
        feed = Feed(unconverted(frame), columns, packer, whole=len(crew) == 1)
        size = assignment.foresee(feed, memory, external_memory, context, meter)
        choice = assignment.place(size, feed, memory, external_memory)
        # A query's rows may be in any partition, so each worker must join all of its own.
        count = assignment.part_count(size, memory, choice.on_disk) if group is None else 1
        landed = assignment.deal(feed, math.ceil(feed.total / count), crew, choice, context, meter)
        seen = context.client.gather(context.client.map(partitions.facts_of, landed, pure=False))

    facts = Facts.of_all(seen)
    recipe = _recipe(columns, dtypes, facts)
    homes, pieces = context.client.who_has(landed), []
    for part, each in zip(landed, seen, strict=True):
        home = min(homes[part.key], default="", key=lambda at: at not in crew)
        piece = Piece(part, home, each.rows, choice.tier)
        if each.rows and each.levels != facts.levels:
            piece = conformed(piece, list(range(len(recipe.features))), dict(facts.levels), context)
        pieces += [piece] * bool(each.rows)
    matrix = HeteroDMatrix(pieces, recipe, facts, external_memory)
    if ref is not None:
        matrix = bind(matrix, ref._recipe, context, "this frame", "`ref`")
    _describe(matrix, crew)
    return matrix


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, HeteroError) or not capacity.is_out_of_memory(error):
            raise
        raise HeteroError(
            f"Out of memory while the rows were packed and sent to the GPU workers: {error}. Use "
            "smaller partitions or more workers. For a cuDF frame, RMM's maximum_pool_size must "
            "leave room for a few partitions."
        ) from error


def _recipe(columns: Columns, dtypes: Mapping[Hashable, Any], facts: Facts) -> ModelMetadata:
    if not facts.rows:
        raise HeteroError(
            "The data has no rows, so there is nothing to train on. Check the path, and any "
            "filter before this step."
        )
    names = [str(name) for name in columns.features]
    coded = {names[at]: list(levels) for at, levels in facts.levels.items() if at != LABEL}
    for name, levels in coded.items():
        categories.check_count(len(levels), name)
    classes = list(facts.levels.get(LABEL, ()))
    if len(classes) > packing.MOST_CLASSES:
        raise HeteroError(
            f"A label of text or categories may have {packing.MOST_CLASSES:,} classes, but "
            f"{columns.label!r} has {len(classes):,}: {listed(classes)}. If those are meant as "
            "numbers, convert the column first."
        )
    return ModelMetadata(
        features=names,
        label=str(columns.label),
        types={str(name): str(dtypes[name]) for name in columns.features},
        categories=coded,
        classes=classes,
        group="" if columns.group is None else str(columns.group),
        base_margin=[str(name) for name in columns.base_margin],
        rows=facts.rows,
    )


def _describe(matrix: HeteroDMatrix, crew: Crew) -> None:
    recipe = matrix._recipe
    if blurred := sorted(matrix._facts.blurred):
        warn(
            f"float32 cannot tell some whole numbers in {listed(blurred)} from their neighbours, "
            "as they exceed 16,777,216. Subtract an offset, or leave out a column of ids."
        )
    for name, levels in [*recipe.categories.items(), (recipe.label, recipe.classes)]:
        if categories.is_mostly_numbers(tuple(levels)):
            warn(
                f"The column {name!r} is text, so each of its {len(levels):,} values is a "
                "category, though nearly all look like numbers. If they are, convert it first."
            )
        elif len(levels) > max(_MANY_CATEGORIES, matrix.num_row() / 2):
            warn(
                f"The column {name!r} has {len(levels):,} different values in "
                f"{matrix.num_row():,} rows. If it is an id, leave it out with `exclude`."
            )
    if recipe.categories:
        log_notice(f"The categorical features are {listed(recipe.categories)}.", once=True)
    rows = {
        worker.name: sum(piece.rows for piece in matrix._pieces if piece.home == address)
        for address, (worker, _) in crew.items()
    }
    spread = ", ".join(f"{count:,} on {name}" for name, count in rows.items())
    log_notice(
        f"The matrix has {matrix.num_row():,} rows by {matrix.num_col()} features: {spread}."
    )
