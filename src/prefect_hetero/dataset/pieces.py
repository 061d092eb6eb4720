"""A matrix as its pieces on the workers, and how it is brought into line with another."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from distributed import Future
from xgboost.dask import DaskDMatrix

from prefect_hetero.data.columns import listed
from prefect_hetero.data.devices import moved
from prefect_hetero.dataset import disk, partitions
from prefect_hetero.dataset.capacity import Tier
from prefect_hetero.dataset.partitions import LABEL, Facts, Part
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.categories import Levels
from prefect_hetero.models.columns import booster_names
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.placement.context import PlacementContext

_UPLOADED = (*partitions.FLOATS, "qid")


@dataclass(frozen=True)
class Piece:
    """One part of a matrix, and the worker on which it was put."""

    future: Future[Part]
    home: str
    rows: int
    tier: Tier


class HeteroDMatrix(DaskDMatrix):
    """A `DaskDMatrix` whose rows lie, as float32, on the GPU workers."""

    def __init__(
        self, pieces: list[Piece], recipe: ModelMetadata, facts: Facts, external: bool | None = None
    ) -> None:
        # DaskDMatrix's own constructor would persist a frame wherever Dask likes.
        self._pieces, self._recipe, self._facts = pieces, recipe, facts
        self._external = external
        self.feature_names = booster_names(recipe.features)
        self.enable_categorical = bool(recipe.categories)
        kinds = ["c" if name in recipe.categories else "float" for name in recipe.features]
        self.feature_types = kinds if recipe.categories else None
        self.feature_weights, self.missing, self.is_quantile = None, np.nan, False
        self._n_cols = len(recipe.features)
        self.worker_map = defaultdict(list)
        for piece in pieces:
            self.worker_map[piece.home].append(piece.future)

    @property
    def partition_order(self) -> Any:  # type: ignore[override]
        raise HeteroError(
            "This matrix's rows are no longer in the frame's order, so predictions made from it "
            "could not be matched to them. Predict from the frame."
        )

    def _create_fn_args(self, worker_addr: str) -> dict[str, Any]:
        self.check_in_memory("xgboost.dask")
        args = super()._create_fn_args(worker_addr)
        if args["parts"] and self._pieces[0].tier is Tier.STREAMED:
            # `xgboost.dask` cannot stream, and would copy host rows several times over.
            here = {"workers": [worker_addr], "pure": False}
            args["parts"] = [each.client.submit(_upload, each, **here) for each in args["parts"]]
        return args

    def check_in_memory(self, user: str) -> None:
        if self._pieces[0].tier is Tier.EXTERNAL:
            raise HeteroError(
                f"{user} needs a matrix in memory, but this one is in external memory, as it is "
                "too large or that was asked for. Use `train_xgboost` with tree_method=hist, or "
                "add GPU workers."
            )

    def num_row(self) -> int:
        return self._facts.rows

    def __repr__(self) -> str:
        size = f"{self.num_row()} rows by {self.num_col()} features"
        return f"<DaskDMatrix of {size}, on {len(self.worker_map)} worker(s)>"


def bind(
    matrix: HeteroDMatrix, to: ModelMetadata, context: PlacementContext, which: str, other: str
) -> HeteroDMatrix:
    """Return the matrix with another's features, matched by name, and with its codes."""
    own = matrix._recipe
    check_match(own, to, which, other)
    if blurred := matrix._facts.blurred & to.categories.keys():
        raise HeteroError(
            f"{listed(sorted(blurred))} has categories in {other}, but in {which} it holds "
            "numbers too large to match to them. Read it as text or as a category in both."
        )
    recipe = replace(own, features=to.features, categories=to.categories, classes=to.classes)
    if recipe == own:
        return matrix
    order, levels = [own.features.index(name) for name in to.features], levels_of(to)
    pieces = [conformed(piece, order, levels, context) for piece in matrix._pieces]
    return HeteroDMatrix(pieces, recipe, matrix._facts, matrix._external)


def check_match(own: ModelMetadata, to: ModelMetadata, which: str, other: str) -> None:
    """Raise unless the data of one recipe can be coded as another's. Both are named for errors."""
    if missing := [name for name in to.features if name not in own.features]:
        raise HeteroError(
            f"The feature {listed(missing)} is in {other}, but not in {which}. Give both the "
            "same `features`."
        )
    texts = [name for name in to.features if name in own.categories and name not in to.categories]
    if texts := texts + [own.label] * bool(own.classes and not to.classes):
        raise HeteroError(
            f"{listed(texts)} holds numbers in {other}, but text or categories in {which}. "
            "Give it the same type in both."
        )
    if unknown := categories.absent(own.classes, to.classes):
        raise HeteroError(
            f"The label has the class {listed(unknown)} in {which}, but only "
            f"{listed(to.classes)} in {other}. Drop those rows, or train on that class too."
        )


def levels_of(recipe: ModelMetadata) -> dict[int, Levels]:
    coded = {at: recipe.categories.get(name) for at, name in enumerate(recipe.features)}
    coded[LABEL] = recipe.classes or None
    return {at: tuple(levels) for at, levels in coded.items() if levels is not None}


def conformed(
    piece: Piece, order: list[int], levels: dict[int, Levels], context: PlacementContext
) -> Piece:
    """Recode a piece where it lies."""
    where = {"workers": [piece.home], "allow_other_workers": True}
    future = context.client.submit(
        _conform, piece.future, _Layout(order, levels), pure=False, **where
    )
    return replace(piece, future=future)


class _Layout:
    """Keeps Dask from searching every category for the keys of tasks."""

    def __init__(self, order: list[int], levels: dict[int, Levels]) -> None:
        self.order, self.levels = order, levels


def _upload(part: Part) -> Part:
    part = disk.loaded(part)
    return part | {name: moved(each, True) for name, each in part.items() if name in _UPLOADED}


def _conform(part: Part, layout: _Layout) -> Part:
    new = partitions.conform(disk.loaded(part), layout.order, layout.levels)
    return disk.stored(new) if disk.is_stored(part) else new
