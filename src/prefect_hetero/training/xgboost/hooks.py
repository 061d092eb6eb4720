"""The user's own code in a training: an objective, a metric and callbacks. No I/O."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle
import numpy as np
from xgboost.callback import TrainingCallback

from prefect_hetero.errors import HeteroError

_DEEPEST = 6


@dataclass(frozen=True)
class Hooks:
    """Each worker gets its own copy, which sees that worker's rows."""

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
        outline = _outline([self.objective, self.metric, self.callbacks], _DEEPEST)
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:16]


def _outline(value: Any, depth: int) -> Any:
    """A pickle would not do: it holds file names, line numbers and random ids of classes."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if not depth:
        return type(value).__name__
    inner = functools.partial(_outline, depth=depth - 1)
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
        parts = [code, value.__defaults__, value.__kwdefaults__, *cells, *used]
        return [inner(part) for part in parts]
    if isinstance(value, functools.partial):
        return [inner(part) for part in (value.func, value.args, value.keywords)]
    if isinstance(value, MethodType):
        return inner(value.__func__), inner(value.__self__)
    if isinstance(value, TrainingCallback) or (callable(value) and not isinstance(value, type)):
        kind = type(value)
        is_users = not kind.__module__.startswith(("xgboost", "numpy", "builtins"))
        methods = {k: v for k, v in vars(kind).items() if is_users and type(v) is FunctionType}
        return kind.__name__, inner(methods), inner(getattr(value, "__dict__", None))
    return getattr(value, "__name__", type(value).__name__)
