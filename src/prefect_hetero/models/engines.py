"""The interface that each kind of model implements for `Model`, `predict` and `evaluate`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, Self

from prefect_hetero.models.metadata import ModelMetadata

Purpose = Literal["regression", "binary", "multiclass", "ranking", "clustering"]
Score = Literal["value", "probability", "margin", "contributions"]


class Engine(ABC):
    """A trained estimator, which scores float32 rows and is saved without pickle.

    Attributes:
        kind: The name of this kind of model in a manifest.
        file: The name of its file in a model's folder.
        estimator: The underlying library's model object.
        purpose: What it was trained for.
        width: How many values it gives for a row: 1 if it is binary, one for each class if it is
            multiclass.
        dtype: The type of those values.
        scores: The kinds of score that it can give.
        values_are_probabilities: Whether the scores "value" and "probability" are the same.
    """

    kind: ClassVar[str]
    file: ClassVar[str]
    estimator: Any
    purpose: Purpose
    width: int
    dtype: str = "float32"
    scores: frozenset[Score]
    values_are_probabilities: bool = False

    @classmethod
    @abstractmethod
    def from_bytes(cls, raw: bytes) -> Self:
        """Read what `to_bytes` wrote. Raise ValueError for anything else."""

    @abstractmethod
    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""

    def for_saving(self, metadata: ModelMetadata) -> "tuple[Engine, ModelMetadata]":
        """Return what to save, so that the file is also right in the estimator's own library."""
        return self, metadata

    @abstractmethod
    def score(self, rows: Any, what: Score, base_margin: Any = None) -> Any:
        """Score a NumPy or CuPy array of rows. This is thread-safe.

        The result has the shape (rows, width), and (rows, width, features + 1) for contributions.
        "value" is the estimator's usual output. For a multiclass one it is greatest for the class
        predicted.
        """

    def classify(self, values: Any) -> Any:
        """Return the code of each row's class, from the scores that "value" gives."""
        return values.argmax(axis=1) if self.purpose == "multiclass" else values[:, 0] > 0.5

    def infer_metadata(self) -> ModelMetadata:
        """Return the metadata that can be read from the estimator itself."""
        return ModelMetadata()

    def versions(self) -> dict[str, str]:
        """Return the versions of the libraries that write the file, for the manifest."""
        return {}
