"""Builds a training matrix on the GPU pool."""

import math
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import numpy as np
from distributed import Future, futures_of, wait
from prefect import task
from prefect.cache_policies import NO_CACHE
from xgboost.dask import DaskDMatrix

from prefect_hetero.clusters.cards import card
from prefect_hetero.data.provenance import bookkeeping_columns
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import capacity, packing
from prefect_hetero.models.columns import Columns, booster_names, choose_columns, dtypes_of, listed
from prefect_hetero.models.crew import Crew, muster, wait_for_pool
from prefect_hetero.models.devices import is_on_card
from prefect_hetero.models.frames import as_dask_frame
from prefect_hetero.models.packing import Facts, Part
from prefect_hetero.placement.pinning import unpin
from prefect_hetero.placement.scope import Scope, require_scope
from prefect_hetero.placement.telling import Meter, tell, warn

# Many small parts slow XGBoost down; one large one could not arrive while reading goes on.
_PARTS_PER_WORKER = 8
_LARGEST_PART = 2**30


@dataclass(frozen=True)
class Piece:
    """One part of a matrix, and the worker on which it was put."""

    future: Future[Part]
    home: str
    rows: int


class HeteroDMatrix(DaskDMatrix):
    """A `DaskDMatrix` whose rows lie, as float32, on the GPU workers."""

    def __init__(
        self, pieces: list[Piece], columns: Columns, types: dict[str, str], facts: Facts
    ) -> None:
        # DaskDMatrix's own constructor would persist a frame wherever Dask likes.
        self._pieces, self._facts, self._types = pieces, facts, types
        self._label = str(columns.label)
        self._features = [str(name) for name in columns.features]
        self.feature_names = booster_names(self._features)
        self.feature_types = self.feature_weights = None
        self.missing, self.enable_categorical, self.is_quantile = np.nan, False, False
        self._n_cols = len(self._features)
        self.worker_map = defaultdict(list)
        for piece in pieces:
            self.worker_map[piece.home].append(piece.future)

    @property
    def partition_order(self) -> Any:  # type: ignore[override]
        raise HeteroError(
            "This matrix's rows are no longer in the frame's order, so predictions made from it "
            "could not be matched to them. Predict from the frame."
        )

    def num_row(self) -> int:
        return self._facts.rows

    def __repr__(self) -> str:
        size = f"{self.num_row()} rows by {self.num_col()} features"
        return f"<DaskDMatrix of {size}, on {len(self.worker_map)} worker(s)>"


@task(tags=["gpu"], cache_policy=NO_CACHE, persist_result=False)
def make_dmatrix(
    frame: Any,
    *,
    label: Hashable,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    weight: Hashable | None = None,
) -> DaskDMatrix:
    """Pack a dataframe into float32 on the CPU workers, and deal its rows over the GPU workers.

    Args:
        frame: A Dask dataframe of pandas or cuDF partitions. A cuDF one stays on its cards.
        label: The column to predict.
        features: The columns to predict from. By default all others, except for partition keys
            and the file name column.
        exclude: Columns that are not features.
        weight: The column of row weights.
    """
    scope = require_scope("make_dmatrix")
    frame, maker = unpin(as_dask_frame(frame, "make_dmatrix"))
    dtypes = dtypes_of(frame)
    columns = choose_columns(dtypes, label, features, exclude, weight, bookkeeping_columns(frame))
    crew = muster(scope, wait_for_pool(scope, "make_dmatrix"))
    packer = scope.as_label(maker) if maker else scope

    with Meter(scope, "Reading and packing", frame.npartitions) as meter:
        packed = _pack(frame, columns, packer)
        if is_on_card(frame._meta):
            parts = packed
        else:
            size = _foresee(packed, crew, scope, meter)
            parts = _deal(packed, size, crew, packer, scope)
        # Dask frees each packed partition once it has been dealt, unless we still hold it.
        del packed
        facts = scope.client.map(packing.facts_of, parts, pure=False)
        _follow(facts, scope, meter, frame.npartitions)
        seen = scope.client.gather(facts)

    homes = scope.client.who_has(parts)
    pieces = [
        Piece(part, min(homes[part.key], default="", key=lambda at: at not in crew), each.rows)
        for part, each in zip(parts, seen, strict=True)
        if each.rows
    ]
    types = {str(name): str(dtypes[name]) for name in columns.features}
    matrix = HeteroDMatrix(pieces, columns, types, Facts.of_all(seen))
    _describe(matrix, crew)
    return matrix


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
    packed: list[Future[Part]], size: float, crew: Crew, packer: Scope, scope: Scope
) -> list[Future[Part]]:
    """Give every worker an equal cut of every partition, joined into a few parts as they come."""
    step = math.ceil(len(packed) / max(_PARTS_PER_WORKER, size / _LARGEST_PART))
    token, parts = uuid.uuid4().hex, []
    for share, (address, (_, its_card)) in enumerate(crew.items()):
        cuts = packed
        if len(crew) > 1:
            with packer.entered():
                options = {"share": share, "shares": len(crew), "pure": False}
                cuts = scope.client.map(packing.cut, packed, range(len(packed)), **options)
        groups = [cuts[start : start + step] for start in range(0, len(cuts), step)]
        parts += scope.client.map(
            _land,
            groups,
            key=[f"land-{token}-{share}-{index}" for index in range(len(groups))],
            use_card=its_card is not None,
            workers=[address],
            allow_other_workers=True,
        )
    return parts


def _land(parts: Sequence[Part], use_card: bool) -> Part:
    try:
        return packing.join_parts(parts, on_card=use_card and card() is not None)
    except MemoryError as error:
        raise HeteroError(
            f"Out of memory while a matrix was copied to its GPU worker: {error}. Add GPU "
            "workers, use fewer rows or features, or shrink the RMM pool."
        ) from None


def _follow(futures: list[Future[Any]], scope: Scope, meter: Meter, total: int) -> None:
    """Wait for the futures, showing progress. The first failure ends the wait."""
    while pending := [future for future in futures if future.status != "finished"]:
        scope.client.gather([future for future in pending if future.done()])
        meter.update(total - math.ceil(total * len(pending) / len(futures)))
        with suppress(TimeoutError):
            wait(pending, timeout=0.25)


def _describe(matrix: HeteroDMatrix, crew: Crew) -> None:
    if not matrix.num_row():
        raise HeteroError(
            "The data has no rows, so there is nothing to train on. Check the path, and any "
            "filter before this step."
        )
    if blurred := sorted(matrix._facts.blurred):
        warn(
            f"float32 cannot tell some whole numbers in {listed(blurred)} from their neighbours, "
            "as they exceed 16,777,216. Subtract an offset, or leave out a column of ids."
        )
    rows = {
        worker.name: sum(piece.rows for piece in matrix._pieces if piece.home == address)
        for address, (worker, _) in crew.items()
    }
    spread = ", ".join(f"{count:,} on {name}" for name, count in rows.items())
    tell(f"The matrix has {matrix.num_row():,} rows by {matrix.num_col()} features: {spread}.")
