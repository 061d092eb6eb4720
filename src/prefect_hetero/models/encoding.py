"""Turns a frame into the float32 rows that a model takes, on a worker or in any process."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from prefect_hetero.data.columns import find, listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.arrays import pack_margins, pack_table
from prefect_hetero.models.categories import Codebook, Level, as_missing
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.models.metadata import ModelMetadata


@dataclass(frozen=True)
class Inputs:
    """A frame's columns for a model.

    Attributes:
        features: The column for each of the model's features.
        base_margin: The columns that each prediction starts from.
        numbers: Those of both that the model knows as numbers.
    """

    features: list[Hashable]
    base_margin: list[Hashable]
    numbers: list[Hashable]

    @property
    def all(self) -> list[Hashable]:
        return list(dict.fromkeys([*self.features, *self.base_margin]))

    def check_types(self, dtypes: Mapping[Hashable, Any]) -> None:
        check_numeric(
            dtypes,
            self.numbers,
            "column that the model knows as numbers must hold numbers",
            "Prepare it as it was for training.",
        )


class Encoder:
    """Encodes rows as a model's training rows were. It may be used from several threads.

    Args:
        metadata: The model's.
        missing: The value that stands for a missing one, if the model does not know it.
    """

    def __init__(self, metadata: ModelMetadata, missing: object = None) -> None:
        given, own = as_missing(missing), metadata.missing
        if None not in (given, own) and given != own:
            raise HeteroError(
                f"The model was trained with missing={own!r}, but `missing` is {given!r}. Leave "
                "it out, and make any other such value NaN first."
            )
        self._features, self._margins = metadata.features, metadata.base_margin
        self._by_position = metadata.by_position
        self._missing = own if given is None else given
        self._codebooks = {
            name: Codebook(levels, self._missing_level(levels, is_ours=bool(metadata.label)))
            for name, levels in metadata.categories.items()
        }

    @property
    def columns(self) -> list[Hashable]:
        """The names of the columns that the model needs."""
        return [*self._features, *self._margins]

    def match(self, columns: Collection[Hashable], others: Collection[Hashable] = ()) -> Inputs:
        """Find the features among a frame's columns: by name, or in order if they have no names.

        `others` are the columns that the caller uses for something else.
        """
        if not self._by_position or set(self._features) <= set(map(str, columns)):
            features = find(self._features, columns, "feature")
        elif len(features := [c for c in columns if c not in others]) != len(self._features):
            raise HeteroError(
                f"The model has no names for its {len(self._features)} features, so the data must "
                f"have just those, in order, beside the columns that are kept. It has "
                f"{len(features)}: {listed(features)}. Select the features first, or name them "
                "f0, f1 and so on."
            )
        margins = find(self._margins, columns, "base margin") if self._margins else []
        coded = self._coded(features)
        return Inputs(features, margins, [*(c for c in features if c not in coded), *margins])

    def only_text(self, inputs: Inputs) -> list[Hashable]:
        """List the columns in which no number could be among the categories."""
        return [c for c, codebook in self._coded(inputs.features).items() if codebook.is_only_text]

    def encode(self, frame: Any, inputs: Inputs, strict: bool = False) -> dict[str, Any]:
        """Return a frame's `data`, and its `base_margin` if it has one, on the frame's device.

        With `strict`, a category of the wrong type is an error, and not just an unseen one.
        """
        coded = self._coded(inputs.features).items()
        codes = {column: book.encode(frame[column], column, strict) for column, book in coded}
        data = pack_table(frame, inputs.features, "feature", codes, missing=self._missing)
        if not inputs.base_margin:
            return {"data": data}
        return {"data": data, "base_margin": pack_margins(frame, inputs.base_margin)}

    def _missing_level(self, levels: list[Level], is_ours: bool) -> Level | None:
        if is_ours or not isinstance(self._missing, float):
            return self._missing
        # Plain XGBoost compares `missing` with a category's code, and not with its value.
        return levels[int(self._missing)] if self._missing in range(len(levels)) else None

    def _coded(self, features: list[Hashable]) -> dict[Hashable, Codebook]:
        pairs = zip(features, self._features, strict=True)
        return {column: self._codebooks[name] for column, name in pairs if name in self._codebooks}
