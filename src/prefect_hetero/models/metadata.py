"""The metadata that a matrix or a model keeps about its training frame. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from prefect_hetero.models.categories import Level

# The fields needed to turn a frame into the model's input, and its output back into labels.
ENCODING = ("features", "label", "categories", "classes", "base_margin", "by_position")


@dataclass(frozen=True)
class ModelMetadata:
    """How a model was trained. The field names are the keys of `manifest.json`.

    Attributes:
        types: Each feature's type in the training frame.
        categories: The values of each text or categorical feature, in the order of their codes.
        classes: The same for a text or categorical label.
        group: The column that names each row's query.
        base_margin: The columns that each prediction starts from.
        by_position: Whether the model has no feature names, so that columns are matched in order.
        device: "cuda" or "cpu": the device that the model was actually trained on.
        sources: Each `path` that the training rows were read from. A table's entry also has its
            `format` and `version`.
        diagnostics: A summary of its predictions on labelled rows, which the model card draws.
    """

    features: list[str] = field(default_factory=list)
    label: str = ""
    types: dict[str, str] = field(default_factory=dict)
    categories: dict[str, list[Level]] = field(default_factory=dict)
    classes: list[Level] = field(default_factory=list)
    group: str = ""
    base_margin: list[str] = field(default_factory=list)
    by_position: bool = False
    parameters: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    device: str = ""
    sources: list[dict[str, Any]] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Read this class's fields and ignore the rest. Raise TypeError for a wrong type."""
        given = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
        for name, value in given.items():
            if not isinstance(value, kind := type(getattr(cls(), name))):
                raise TypeError(f"{name} must be a {kind.__name__}")
        return cls(**given)


def json_default(value: Any) -> Any:
    """Convert a value that `json` cannot serialize, such as a parameter given as a NumPy value."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
