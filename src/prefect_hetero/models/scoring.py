"""Brings a model to the partitions of a frame, for `predict` and `evaluate`."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd

from prefect_hetero.clusters.cards import card
from prefect_hetero.data.provenance import bookkeeping_columns
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.columns import check_numeric, dtypes_of, find, listed
from prefect_hetero.models.devices import is_on_card, moved
from prefect_hetero.models.model import Model
from prefect_hetero.models.packing import pack_margins, pack_table
from prefect_hetero.models.recipe import Recipe
from prefect_hetero.placement.pools import GPU_MARKER
from prefect_hetero.placement.scope import current_scope
from prefect_hetero.placement.shared import Shared
from prefect_hetero.placement.telling import tell


@dataclass(frozen=True)
class Scorer:
    """Small enough for a task graph. Each worker fetches and loads the model once."""

    model: Shared[Model]
    features: list[Hashable]
    base_margin: list[Hashable]
    use_card: bool

    @classmethod
    def of(cls, model: Model, frame: dd.DataFrame, others: Collection[Hashable]) -> "Scorer":
        """Match a model to a frame. `others` are the columns that the caller has a use for."""
        recipe, dtypes = model._recipe, dtypes_of(frame)
        features = match_features(recipe, dtypes, {*others, *bookkeeping_columns(frame)})
        if recipe.by_position:
            tell(f"The model has no names for its features. It takes {listed(features)}, in order.")
        margins = find(recipe.base_margin, dtypes, "base margin")
        pairs = zip(features, recipe.features, strict=True)
        check_numeric(
            dtypes,
            [*(column for column, name in pairs if name not in recipe.categories), *margins],
            "column that the model knows as numbers must hold numbers",
            "Prepare it as it was for training.",
        )
        scope = current_scope()
        use_card = is_on_card(frame._meta) or bool(scope and GPU_MARKER in scope.label.pool)
        return cls(Shared(model), features, margins, use_card)

    def columns(self, *others: Hashable) -> list[Hashable]:
        """List the columns to read."""
        return list(dict.fromkeys([*self.features, *self.base_margin, *others]))

    def inputs(self, partition: Any) -> tuple[Any, Any]:
        """Return a partition's rows and base margins, on the device that is to score them."""
        recipe, on_card = self.model.get()._recipe, self.use_card and card() is not None
        codes = {
            column: categories.encode(partition[column], column, recipe.categories[name])
            for column, name in zip(self.features, recipe.features, strict=True)
            if name in recipe.categories
        }
        rows = moved(pack_table(partition, self.features, "feature", codes), on_card)
        if not self.base_margin:
            return rows, None
        return rows, moved(pack_margins(partition, self.base_margin), on_card)


def match_features(
    recipe: Recipe, dtypes: Mapping[Hashable, Any], others: Collection[Hashable]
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
