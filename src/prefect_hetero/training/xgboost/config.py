"""What the workers are given for a training: its settings, and the user's own code. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from xgboost.callback import TrainingCallback

from prefect_hetero.dataset.capacity import Tier
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.history import History
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.training.xgboost.bins import BinEdges
from prefect_hetero.training.xgboost.fingerprint import fingerprint


@dataclass(frozen=True)
class TrainConfig:
    """The settings of a training, which are the same for all its ranks.

    Attributes:
        sets: The name of each set to evaluate, and its matrix. Matrix 0 is the one trained on.
        origin: What the training is made from, which a checkpoint must match to be resumed.
        checkpoint_key: The key in the run store under which rank 0 saves its checkpoints.
        bins_key: The key in the run store for the training matrix's bin edges.
        hooks: The user's `Hooks`. They stay pickled, as the scheduler may lack their imports.
        start: The checkpoint to resume from. A model that is continued is one with no rounds.
        bin_edges: The edges to bin the rows by. Without them, the workers sketch the quantiles.
        has_stored_edges: Whether the ranks fetch `bin_edges` from the run store. Dask keeps its
            last thousand messages, so sending them with each trial would fill a worker's memory.
        bin_validation_sets: Whether the other sets are binned as the training set is.
        is_watched: Whether the progress includes the history, and the training can be told to stop.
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
    checkpoint_key: str
    bins_key: str
    hooks: bytes = field(repr=False)
    start: bytes | None = field(default=None, repr=False)
    bin_edges: BinEdges | None = field(default=None, repr=False)
    has_stored_edges: bool = False
    bin_validation_sets: bool = True
    is_watched: bool = False

    @property
    def progress_key(self) -> str:
        return f"{self.checkpoint_key}-progress"

    @property
    def stop_key(self) -> str:
        return f"{self.checkpoint_key}-stop"

    @property
    def notes(self) -> list[str]:
        return [self.checkpoint_key, self.progress_key, self.stop_key]


@dataclass(frozen=True)
class RankConfig:
    """One worker's settings for an attempt at training.

    Attributes:
        count: How many ranks there are.
        on_host: How many of them are on this one's host.
        communicator: The arguments of XGBoost's communicator, or None if the worker is alone.
        batch_bytes: The most that is read from disk, or copied to the GPU, at once.
        page_bytes: The size up to which a GPU's external memory joins batches into pages.
        spare_bytes: The room that the training leaves for the binned rows of other matrices.
        partition_keys: For each matrix, a name for the worker's partitions.
        error_key: The key in the run store for a rank's error. With its number, for its start.
    """

    number: int
    count: int
    on_host: int
    communicator: dict[str, Any] | None
    tier: Tier
    batch_bytes: int
    page_bytes: int
    spare_bytes: float
    partition_keys: list[str]
    error_key: str


@dataclass(frozen=True)
class RoundReport:
    """What rank 0 reports of a training's progress.

    Attributes:
        scores: The last round's, as text.
        saved_round: The round of the last checkpoint.
        history: Empty unless the training is watched.
    """

    rounds: int
    scores: str
    saved_round: int
    history: History


@dataclass(frozen=True)
class Hooks:
    """The user's objective, metric and callbacks. Each worker runs a copy on its own rows."""

    objective: Callable[..., Any] | None = None
    metric: Callable[..., Any] | None = None
    callbacks: Sequence[TrainingCallback] = ()

    def __post_init__(self) -> None:
        for name, parameter in (("objective", "objective"), ("metric", "eval_metric")):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise HeteroError(
                    f"`{name}` must be a function, but is {given!r}. One of XGBoost's own goes in "
                    f"`params`, as {parameter!r}."
                )
        if not isinstance(self.callbacks, Sequence) or not all(
            isinstance(each, TrainingCallback) for each in self.callbacks
        ):
            raise HeteroError("`callbacks` must be a list of xgboost.callback.TrainingCallback.")

    def pickled(self) -> bytes:
        return bytes(cloudpickle.dumps(self))

    def fingerprint(self) -> str:
        """Return a digest of the code and its settings. Raise `UnknownCode` if there is none."""
        return fingerprint([self.objective, self.metric, self.callbacks])
