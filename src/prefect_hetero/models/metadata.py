"""The metadata that a matrix or a model keeps about its training frame. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from prefect_hetero.models.categories import Level, Missing

# The latest version of the manifest, and of the encoding that a booster keeps as an attribute.
FORMAT_VERSION = 2
# The fields needed to turn a frame into the model's input, and its output back into labels.
ENCODING = ("features", "label", "categories", "classes", "base_margin", "by_position")


@dataclass(frozen=True)
class ModelMetadata:
    """How a model was trained. The field names are the keys of `manifest.json`.

    Attributes:
        types: Each feature's type in the training frame.
        categories: The values of each text or categorical feature, in the order of their codes.
        classes: The same for a text or categorical label, or one whose `positive` class was set.
        group: The column that names each row's query.
        base_margin: The columns that each prediction starts from.
        by_position: Whether the model has no feature names, so that columns are matched in order.
        device: "cuda" or "cpu": the device that the model was actually trained on.
        sources: Each `path` that the training rows were read from. A table's entry also has its
            `format` and `version`.
        missing: The value that stands for a missing one in the features, beside NaN and null.
        rounds: How many rounds were trained, if the saved booster ends before the last of them.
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
    missing: Missing = None
    rounds: int = 0
    diagnostics: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Read this class's fields and ignore the rest. Raise TypeError for a wrong type."""
        given = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
        for name, value in given.items():
            kind = Missing if name == "missing" else type(getattr(cls(), name))
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be a {getattr(kind, '__name__', kind)}")
        return cls(**given)

    @property
    def format_version(self) -> int:
        """The oldest format that holds this. A reader of version 1 would overlook `missing`."""
        return 1 if self.missing is None else FORMAT_VERSION


def json_default(value: Any) -> Any:
    """Convert a value that `json` cannot serialize, such as a parameter given as a NumPy value."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
