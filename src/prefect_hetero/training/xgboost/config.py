"""What the workers are given for a training: its settings, and the user's own code. No I/O."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle
import numpy as np
from xgboost.callback import TrainingCallback

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.annotation import PlacementAnnotation

_MAX_DEPTH = 6


@dataclass(frozen=True)
class TrainConfig:
    """The settings of a training, which are the same for all its ranks.

    Attributes:
        sets: The name of each set to evaluate, and its matrix. Matrix 0 is the one trained on.
        origin: What the training is made from, which a checkpoint must match to be resumed.
        checkpoint_key: The key in the run store under which rank 0 saves its checkpoints.
        hooks: The user's `Hooks`. They stay pickled, as the scheduler may lack their imports.
        start: The checkpoint to resume from. A model that is continued is one with no rounds.
        bin_validation_sets: Whether the other sets are binned as the training set is.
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
    hooks: bytes = field(repr=False)
    start: bytes | None = field(default=None, repr=False)
    bin_validation_sets: bool = True

    @property
    def progress_key(self) -> str:
        return f"{self.checkpoint_key}-progress"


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
        """Return a digest of the code and its settings, which is the same in every process."""
        description = _describe([self.objective, self.metric, self.callbacks], _MAX_DEPTH)
        return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _describe(value: Any, depth: int) -> Any:
    """Describe a value for hashing. A pickle holds file names, line numbers and random ids."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if not depth:
        return type(value).__name__
    inner = functools.partial(_describe, depth=depth - 1)
    if isinstance(value, list | tuple):
        return [inner(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, Mapping):
        return sorted((repr(inner(key)), repr(inner(each))) for key, each in value.items())
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [inner(each) for each in value.co_consts]
    if isinstance(value, FunctionType):
        code = value.__code__
        if "-packages" in code.co_filename:
            # An installed library's globals hold caches, which differ from run to run.
            return value.__module__, value.__qualname__
        used = [value.__globals__.get(name) for name in code.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        values = [code, value.__defaults__, value.__kwdefaults__, *cells, *used]
        return [inner(each) for each in values]
    if isinstance(value, functools.partial):
        return [inner(each) for each in (value.func, value.args, value.keywords)]
    if isinstance(value, MethodType):
        return inner(value.__func__), inner(value.__self__)
    if isinstance(value, TrainingCallback) or (callable(value) and not isinstance(value, type)):
        kind = type(value)
        is_users = not kind.__module__.startswith(("xgboost", "numpy", "builtins"))
        methods = {k: v for k, v in vars(kind).items() if is_users and type(v) is FunctionType}
        return kind.__name__, inner(methods), inner(getattr(value, "__dict__", None))
    return getattr(value, "__name__", type(value).__name__)
