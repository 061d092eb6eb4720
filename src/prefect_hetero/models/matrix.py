"""Builds a training matrix on the GPU pool."""

import math
import uuid
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import dask.dataframe as dd
from distributed import Future, futures_of, wait
from prefect import task
from prefect.cache_policies import NO_CACHE
from xgboost.dask import DaskDMatrix

from prefect_hetero.clusters.cards import card
from prefect_hetero.data.provenance import bookkeeping_columns
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import capacity, categories, packing, parts
from prefect_hetero.models.columns import Columns, choose_columns, dtypes_of, listed
from prefect_hetero.models.crew import Crew, muster, wait_for_pool
from prefect_hetero.models.devices import is_on_card
from prefect_hetero.models.frames import as_dask_frame
from prefect_hetero.models.parts import LABEL, Facts, Part
from prefect_hetero.models.pieces import HeteroDMatrix, Piece, bind, conformed
from prefect_hetero.models.recipe import Recipe
from prefect_hetero.placement.pinning import unpin
from prefect_hetero.placement.scope import Scope, require_scope
from prefect_hetero.placement.telling import Meter, tell, warn

# Many small parts slow XGBoost down; one large one could not arrive while reading goes on.
_PARTS_PER_WORKER = 8
_LARGEST_PART = 2**30
# A text feature with this many values, most of them in one row alone, names rows.
_MANY_CATEGORIES = 100


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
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
) -> DaskDMatrix:
    """Pack a dataframe into float32 on the CPU workers, and deal its rows over the GPU workers.

    Args:
        frame: A Dask dataframe of pandas or cuDF partitions. A cuDF one stays on its cards.
        label: The column to predict. Text or categories in it are classes.
        features: The columns to predict from. By default all others, except for partition keys
            and the file name column. Those of text or categories are categorical features.
        exclude: Columns that are not features.
        weight: The column of row weights.
        group: For ranking, the column that names each row's query. The rows need not be sorted.
        base_margin: The column of raw scores that boosting starts from, or one for each class.
        ref: A matrix whose features and categories this one is to share. Only a validation set
            for `xgboost.dask.train` needs it: `train_xgboost` sees to that itself.
    """
    scope = require_scope("make_dmatrix")
    frame, maker = unpin(as_dask_frame(frame, "make_dmatrix"))
    dtypes, bookkeeping = dtypes_of(frame), bookkeeping_columns(frame)
    columns = choose_columns(
        dtypes, label, features, exclude, weight, group, base_margin, bookkeeping
    )
    if ref is not None and not isinstance(ref, HeteroDMatrix):
        raise HeteroError(f"`ref` must come from `make_dmatrix`, but is a {type(ref).__name__}.")
    crew = muster(scope, wait_for_pool(scope, "make_dmatrix"))
    packer = scope.as_label(maker) if maker else scope

    with Meter(scope, "Reading and packing", frame.npartitions) as meter:
        packed = _pack(frame, columns, packer)
        if is_on_card(frame._meta) and group is None:
            landed = packed
        else:
            size = _foresee(packed, crew, scope, meter)
            # A query's rows may be in any partition, so each worker must join all of its own.
            count = max(_PARTS_PER_WORKER, size / _LARGEST_PART) if group is None else 1
            landed = _deal(packed, math.ceil(len(packed) / count), crew, packer, scope)
        # Dask frees each packed partition once it has been dealt, unless we still hold it.
        del packed
        reports = scope.client.map(parts.facts_of, landed, pure=False)
        _follow(reports, scope, meter, frame.npartitions)
        seen = scope.client.gather(reports)

    facts = Facts.of_all(seen)
    recipe = _recipe(columns, dtypes, facts)
    homes, pieces = scope.client.who_has(landed), []
    for part, each in zip(landed, seen, strict=True):
        piece = Piece(
            part, min(homes[part.key], default="", key=lambda at: at not in crew), each.rows
        )
        if each.rows and each.levels != facts.levels:
            piece = conformed(piece, list(range(len(recipe.features))), dict(facts.levels), scope)
        pieces += [piece] * bool(each.rows)
    matrix = HeteroDMatrix(pieces, recipe, facts)
    if ref is not None:
        matrix = bind(matrix, ref._recipe, scope, "this frame", "`ref`")
    _describe(matrix, crew)
    return matrix


def _recipe(columns: Columns, dtypes: Mapping[Hashable, Any], facts: Facts) -> Recipe:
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
    return Recipe(
        features=names,
        label=str(columns.label),
        types={str(name): str(dtypes[name]) for name in columns.features},
        categories=coded,
        classes=classes,
        group="" if columns.group is None else str(columns.group),
        base_margin=[str(name) for name in columns.base_margin],
        rows=facts.rows,
    )


def _pack(frame: dd.DataFrame, columns: Columns, packer: Scope) -> list[Future[Part]]:
    """Pack in the frame's own pool, where it fuses with the read, which skips unused columns."""
    packed = frame[columns.all].map_partitions(
        packing.pack, columns, meta=(None, object), enforce_metadata=False, clear_divisions=True
    )
    with packer.entered():
        futures = futures_of(packer.client.persist(packed.optimize()))
    return sorted(futures, key=lambda future: future.key[1])


def _foresee(packed: list[Future[Part]], crew: Crew, scope: Scope, meter: Meter) -> float:
    """Estimate each worker's share in bytes. If it may not fit, measure it before any is sent."""

    def share() -> float:
        done = [future for future in packed if future.done()]
        scope.client.gather([future for future in done if future.status != "finished"])
        sizes = scope.client.nbytes([future.key for future in done], summary=False)
        return float(sum(sizes.values()) / len(done) * len(packed) / len(crew))

    wait(packed, return_when="FIRST_COMPLETED")
    size = share()
    if any(
        0 < capacity.room(*member) < 2 * capacity.TRAINING_FACTOR * size for member in crew.values()
    ):
        _follow(packed, scope, meter, len(packed))
        capacity.check_room(dict.fromkeys(crew, size := share()), crew)
    return size


def _deal(
    packed: list[Future[Part]], step: int, crew: Crew, packer: Scope, scope: Scope
) -> list[Future[Part]]:
    """Give every worker an equal cut of every partition, joined `step` at a time as they come."""
    token, landed = uuid.uuid4().hex, []
    for share, (address, (_, its_card)) in enumerate(crew.items()):
        place: dict[str, Any] = {"share": share, "shares": len(crew)}
        cuts = packed
        if len(crew) > 1:
            with packer.entered():
                cuts = scope.client.map(parts.cut, packed, range(len(packed)), pure=False, **place)
        groups = [cuts[start : start + step] for start in range(0, len(cuts), step)]
        landed += scope.client.map(
            _land,
            groups,
            key=[f"land-{token}-{share}-{index}" for index in range(len(groups))],
            use_card=its_card is not None,
            workers=[address],
            allow_other_workers=True,
            **place,
        )
    return landed


def _land(cuts: Sequence[Part], use_card: bool, share: int, shares: int) -> Part:
    try:
        part = parts.join(cuts, on_card=use_card and card() is not None)
    except MemoryError as error:
        raise HeteroError(
            f"Out of memory while a matrix was copied to its GPU worker: {error}. Add GPU "
            "workers, use fewer rows or features, or shrink the RMM pool."
        ) from None
    if "qid" in part:
        # `xgboost.dask` would merge queries of the same number, should two parts ever meet.
        part["qid"] = part["qid"] * shares + share
        if "weight" in part:
            parts.query_weights(part)
    return part


def _follow(futures: list[Future[Any]], scope: Scope, meter: Meter, total: int) -> None:
    """Wait for the futures, showing progress. The first failure ends the wait."""
    while pending := [future for future in futures if future.status != "finished"]:
        scope.client.gather([future for future in pending if future.done()])
        meter.update(total - math.ceil(total * len(pending) / len(futures)))
        with suppress(TimeoutError):
            wait(pending, timeout=0.25)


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
        tell(f"The categorical features are {listed(recipe.categories)}.", once=True)
    rows = {
        worker.name: sum(piece.rows for piece in matrix._pieces if piece.home == address)
        for address, (worker, _) in crew.items()
    }
    spread = ", ".join(f"{count:,} on {name}" for name, count in rows.items())
    tell(f"The matrix has {matrix.num_row():,} rows by {matrix.num_col()} features: {spread}.")
