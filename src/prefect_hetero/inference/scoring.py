"""Brings a model to the partitions of a frame, for `predict` and `evaluate`."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd

from prefect_hetero.clusters.gpus import usable_gpu
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import moved
from prefect_hetero.dataset.packing import pack_margins, pack_table
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.dataset.transfer import as_block
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero._compat.provenance import bookkeeping_columns
from prefect_hetero.models import categories
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pinning import pin, unpin
from prefect_hetero.placement.pools import GPU_MARKER
from prefect_hetero.run_store.shared import Shared


@dataclass(frozen=True)
class Scorer:
    """Small enough for a task graph. Each worker fetches and loads the model once.

    Attributes:
        recipe: All that the workers which only pack rows need of the model.
    """

    model: Shared[Model]
    recipe: Shared[ModelMetadata]
    features: list[Hashable]
    base_margin: list[Hashable]
    use_card: bool

    @classmethod
    def of(cls, model: Model, given: InPlace, others: Collection[Hashable]) -> "Scorer":
        """Match a model to a frame. `others` are the columns that the caller has a use for."""
        recipe, dtypes = internals_of(model).metadata, dtypes_of(given.frame)
        features = match_features(recipe, dtypes, {*others, *bookkeeping_columns(given.frame)})
        if recipe.by_position:
            log_notice(
                f"The model has no names for its features. It takes {listed(features)}, in order."
            )
        margins = find(recipe.base_margin, dtypes, "base margin")
        pairs = zip(features, recipe.features, strict=True)
        check_numeric(
            dtypes,
            [*(column for column, name in pairs if name not in recipe.categories), *margins],
            "column that the model knows as numbers must hold numbers",
            "Prepare it as it was for training.",
        )
        context = current_context()
        use_card = given.is_cudf or bool(context and GPU_MARKER in context.annotation.pool)
        return cls(Shared(model), Shared(recipe), features, margins, use_card)

    def packed(self, frame: dd.DataFrame, others: Sequence[Hashable]) -> Any:
        """Return lazy partitions of float32 rows, with the other columns beside them.

        For the GPU pool they are packed in the frame's own, as a GPU worker has one thread.
        """
        frame, maker = unpin(frame) if self.use_card else (frame, None)
        columns = list(dict.fromkeys([*self.features, *self.base_margin, *others]))
        packed = frame[columns].map_partitions(
            functools.partial(self._pack, others=list(dict.fromkeys(others))),
            meta=(None, object),
            enforce_metadata=False,
            token="pack",
        )
        return pin(packed, maker) if maker else packed

    def inputs(self, packed: Part) -> tuple[Any, Any]:
        """Return a packed partition's rows and base margins, on the device that scores them."""
        on_gpu = self.use_card and usable_gpu() is not None
        margins = moved(packed["base_margin"], on_gpu) if self.base_margin else None
        return moved(packed["data"], on_gpu), margins

    def _pack(self, partition: Any, others: list[Hashable]) -> Part:
        packed = {"others": partition[others]}
        if not len(partition):
            return packed
        recipe = self.recipe.get()
        codes = {
            column: categories.encode(partition[column], column, recipe.categories[name])
            for column, name in zip(self.features, recipe.features, strict=True)
            if name in recipe.categories
        }
        packed["data"] = pack_table(partition, self.features, "feature", codes)
        if self.base_margin:
            packed["base_margin"] = pack_margins(partition, self.base_margin)
        return as_block(packed)


def match_features(
    recipe: ModelMetadata, dtypes: Mapping[Hashable, Any], others: Collection[Hashable]
) -> list[Hashable]:
    """Return the frame's column for each feature: by name, or in order if there are no names."""
    if not recipe.by_position or set(recipe.features) <= set(map(str, dtypes)):
        return find(recipe.features, dtypes, "feature")
    rest = [name for name in dtypes if name not in others]
    if len(rest) != len(recipe.features):
        raise HeteroError(
            f"The model has no names for its {len(recipe.features)} features, so the data must "
            f"have just those, in order, beside the columns that are kept. It has {len(rest)}: "
            f"{listed(rest)}. Select the features first, or name them f0, f1 and so on."
        )
    return rest
