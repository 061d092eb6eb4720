"""The search space: checks what the user gave, and asks a trial for its parameters. No I/O."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from prefect_hetero.errors import HeteroError
from prefect_hetero.training.xgboost.parameters import check_parameters
from prefect_hetero.utils.text import did_you_mean

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

_EXAMPLE = '{"max_depth": {"low": 3, "high": 10}, "grow_policy": ["depthwise", "lossguide"]}'
_RANGE_KEYS = ("low", "high", "log", "step")
_ALIASES = {
    "learning_rate": "eta",
    "min_split_loss": "gamma",
    "reg_alpha": "alpha",
    "reg_lambda": "lambda",
    "random_state": "seed",
    "n_jobs": "nthread",
}
_WHOLE_PARAMETERS = {
    *("max_depth", "max_leaves", "max_bin", "num_parallel_tree", "seed", "top_k", "one_drop"),
    *("max_cat_to_onehot", "max_cat_threshold", "lambdarank_num_pair_per_sample"),
}
# Parameters that are part of an objective's default metric, and the named metric that reads them.
_IN_THE_METRIC = {
    "objective": None,
    "tweedie_variance_power": None,
    "huber_slope": "mphe",
    "quantile_alpha": "quantile",
    "expectile_alpha": "expectile",
}
_CHOOSE_THE_METRIC = ("eval_metric", "disable_default_eval_metric")


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included. They are whole if the bounds are `int`."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def probes(self) -> tuple[Any, ...]:
        return self.low, self.high

    def suggest(self, trial: "BaseTrial", name: str) -> Any:
        if self.is_whole:
            low, high, step = int(self.low), int(self.high), int(self.step or 1)
            return trial.suggest_int(name, low, high, step=step, log=self.log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log)

    def __str__(self) -> str:
        text = f"{'in whole numbers ' * self.is_whole}from {self.low:g} to {self.high:g}"
        return text + (f" in steps of {self.step:g}" if self.step else " on a log scale" * self.log)


@dataclass(frozen=True)
class Choice:
    """One of a list of values."""

    probes: tuple[Any, ...]

    def suggest(self, trial: "BaseTrial", name: str) -> Any:
        return trial.suggest_categorical(name, self.probes)

    def __str__(self) -> str:
        return " or ".join(map(repr, self.probes))


Dimensions = dict[str, Range | Choice]
Complete = Callable[[dict[str, Any]], dict[str, Any]]


def parse_space(
    space: object, params: Mapping[str, Any] | None = None, complete: Complete = dict
) -> Dimensions:
    """Check a dict space beside the fixed parameters. It needs no data, cluster or Optuna.

    `complete` adds what is inferred from the data, such as the objective.

    >>> {k: str(v) for k, v in parse_space({"max_depth": {"low": 3, "high": 9}}).items()}
    {'max_depth': 'in whole numbers from 3 to 9'}
    """
    if not isinstance(space, Mapping) or not space:
        found = "empty" if isinstance(space, Mapping) else f"a {type(space).__name__}"
        raise HeteroError(
            f"`space` must be a function of an Optuna trial, or a dict such as {_EXAMPLE}, but "
            f"is {found}."
        )
    fixed = dict(params or {})
    check_names(space, fixed)
    dimensions = {name: _dimension(name, given) for name, given in space.items()}
    for probe in probes_of(dimensions):
        check_probe(fixed | probe, complete)
    return dimensions


def check_probe(params: dict[str, Any], complete: Complete) -> None:
    try:
        check_parameters(complete(params))
    except HeteroError as error:
        raise HeteroError(f"There is a mistake in `space` or `params`. {error}") from None


def probes_of(dimensions: Dimensions) -> list[dict[str, Any]]:
    """Return parameters to check: each bound and each choice, beside the others' first."""
    first = {name: each.probes[0] for name, each in dimensions.items()}
    others = [first | {name: v} for name, each in dimensions.items() for v in each.probes[1:]]
    return [without_none(probe) for probe in (first, *others)]


def without_none(params: Mapping[str, Any]) -> dict[str, Any]:
    """A choice of None stands for XGBoost's default."""
    return {name: value for name, value in params.items() if value is not None}


def check_names(names: Iterable[object], fixed: Mapping[str, Any]) -> None:
    """Raise for a tuned name that is also fixed, or that would make the scores incomparable."""
    seen = {_ALIASES.get(name, name): ("params", name) for name in fixed}
    for name in names:
        if not isinstance(name, str):
            raise HeteroError(f"The keys of `space` must be parameters' names, not {name!r}.")
        if name in _CHOOSE_THE_METRIC:
            raise HeteroError(
                f"{name!r} cannot be tuned, as trials with different metrics cannot be compared. "
                "Give it only in `params`."
            )
        if changes_the_metric(name, fixed):
            raise HeteroError(
                f"Tuning {name!r} changes the metric, so the trials could not be compared. Give "
                "an `eval_metric` in `params` that does not depend on it."
            )
        if earlier := seen.get(canonical := _ALIASES.get(name, name)):
            where, spelling = earlier
            alias = "" if spelling == name else f", as {spelling!r}"
            raise HeteroError(f"{name!r} is in `space`, and also in `{where}`{alias}. Remove one.")
        seen[canonical] = ("space", name)


def changes_the_metric(name: str, params: Mapping[str, Any]) -> bool:
    """Return whether scores with two values of this parameter measure different things."""
    if name not in _IN_THE_METRIC:
        return name in _CHOOSE_THE_METRIC
    metrics = np.ravel(params.get("eval_metric", ()))
    return not len(metrics) or str(metrics[-1]) == _IN_THE_METRIC[name]


def doubts_about(dimensions: Dimensions) -> list[str]:
    """Return a warning for each range that is valid, but hardly what was meant."""
    return [
        f"The bounds of {name!r} in `space` are whole numbers, so only {each.low} and {each.high} "
        "are tried. For the values between them, give a bound with a fraction, such as "
        f"{each.low + 0.1:g}."
        for name, each in dimensions.items()
        if isinstance(each, Range) and each.is_whole and name not in _WHOLE_PARAMETERS
        if each.high - each.low == 1
    ]


def _dimension(name: str, given: object) -> Range | Choice:
    if isinstance(given, Mapping):
        return _range(name, given)
    if isinstance(given, list | range | np.ndarray):
        return _choice(name, list(given))
    # Other libraries read a pair as a range, so a tuple has no safe meaning.
    if isinstance(given, tuple) and not (len(given) == 2 and all(map(_is_number, given))):
        return _choice(name, list(given))
    raise _mistake(
        name,
        f'must be a range such as {{"low": 3, "high": 10}} or a list of choices, but is {given!r}. '
        "A fixed value goes in `params`",
    )


def _choice(name: str, given: list[Any]) -> Choice:
    values = [each.item() if isinstance(each, np.generic) else each for each in given]
    if not values:
        raise _mistake(name, "is an empty list. Give it at least one choice")
    for value in values:
        if not (value is None or isinstance(value, str | bool) or _is_number(value)):
            raise _mistake(
                name,
                f"has the choice {value!r}, but a study can hold only finite numbers, text and "
                "booleans. For other values, make `space` a function",
            )
    return Choice(tuple(dict.fromkeys(values)))


def _range(name: str, given: Mapping[Any, Any]) -> Range:
    for key in given:
        if key not in _RANGE_KEYS:
            hint = did_you_mean(key, _RANGE_KEYS) or "A range has low, high, log and step."
            raise _mistake(name, f"has the unknown key {key!r}. {hint}")
    log, step = given.get("log", False), given.get("step")
    numbers = {key: given.get(key) for key in ("low", "high")}
    for key, value in (numbers | ({} if step is None else {"step": step})).items():
        if not _is_number(value):
            found = f"it is {value!r}" if key in given else "has none"
            raise _mistake(name, f"needs a finite number as {key!r}, but {found}")
    low, high = given["low"], given["high"]
    if not isinstance(log, bool):
        raise _mistake(name, f"needs true or false as 'log', but it is {log!r}")
    if low > high:
        raise _mistake(name, f"has low ({low}) above high ({high}). Swap them")
    if log and low <= 0:
        raise _mistake(name, f"has a log scale, so low must be above 0, but is {low}")
    if step is not None and (log or step <= 0):
        raise _mistake(name, "can have a step only if it is above 0, and there is no log scale")
    parts = [low, high, step or 1]
    if name in _WHOLE_PARAMETERS and any(each % 1 for each in parts):
        raise _mistake(name, f"takes whole numbers, but has {next(p for p in parts if p % 1)}")
    kind = (
        int if name in _WHOLE_PARAMETERS or all(isinstance(p, Integral) for p in parts) else float
    )
    return Range(kind(low), kind(high), log, step and kind(step))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _mistake(name: str, text: str) -> HeteroError:
    return HeteroError(f"{name!r} in `space` {text}{'' if text.endswith(('.', '?')) else '.'}")
