"""What each worker is told about a training."""

from dataclasses import dataclass, field
from typing import Any

from prefect_hetero.placement.annotation import PlacementAnnotation


@dataclass(frozen=True)
class Course:
    """What is to be trained.

    Attributes:
        sets: The name of each set to evaluate, and its matrix. Matrix 0 is the one trained on.
        note: Where on the scheduler the first rank leaves its checkpoints and its progress.
        hooks: The user's `Hooks`. They stay pickled, as the scheduler may lack their imports.
        start: The checkpoint to go on from. A model that is continued comes as one of no rounds.
    """

    params: dict[str, Any]
    rounds: int
    feature_names: list[str]
    feature_types: list[str] | None
    sets: dict[str, int]
    early_stopping_rounds: int | None
    maximize: bool | None
    checkpoint_seconds: float
    checkpoint_rounds: int | None
    origin: dict[str, Any]
    annotation: PlacementAnnotation
    note: str
    hooks: bytes = field(repr=False)
    start: bytes | None = field(default=None, repr=False)
    bins_validation: bool = True

    @property
    def progress_note(self) -> str:
        return f"{self.note}-progress"
