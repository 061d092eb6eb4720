"""Draws a trial's parameters from a dict or from the user's function. No I/O."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from prefect_hetero.errors import HeteroError
from prefect_hetero.training.tuning import space as spaces
from prefect_hetero.training.tuning.quiet import create_study
from prefect_hetero.training.tuning.result import OWN_COLUMNS
from prefect_hetero.training.xgboost.parameters import check_parameters

Params = dict[str, Any]
SpaceFunction = Callable[[optuna.Trial], object]
# A function is refused if it fails for this many trials in a row, before any is trained.
_PROBES = 5


@dataclass(frozen=True)
class Space:
    """A checked search space.

    Attributes:
        fixed: The parameters that all trials share.
        probes: Tuned parameters that stand for the whole space, such as its bounds.
        distributions: Optuna's description of it. Of a function, only one branch is known.
        description: The ranges and choices, for the log.
        doubts: What the user should be warned of.
    """

    function: SpaceFunction
    fixed: Params
    probes: list[Params]
    distributions: dict[str, BaseDistribution]
    description: str
    doubts: list[str] = field(default_factory=list)

    def suggest(self, trial: optuna.Trial) -> Params:
        """Return a trial's tuned parameters. Raise HeteroError, or the function's `TrialPruned`."""
        return _tuned(_call(self.function, trial), trial, self.fixed)


def checked_space(space: object, params: Params, complete: Callable[[Params], Params]) -> Space:
    """Raise for any mistake that shows without training. `complete` infers the objective."""
    study = create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    if not callable(space):
        dimensions = spaces.parse_space(space, params, complete)

        def function(trial: optuna.Trial) -> Params:
            return {name: each.suggest(trial, name) for name, each in dimensions.items()}

        function(trial := study.ask())
        text = "; ".join(f"{name} {each}" for name, each in dimensions.items())
        probes, doubts = spaces.probes_of(dimensions), spaces.doubts_about(dimensions)
        return Space(function, params, probes, trial.distributions, text, doubts)

    errors = []
    for _ in range(_PROBES):
        try:
            found = _probe(space, study.ask(), params, complete)
        except optuna.TrialPruned:
            continue
        except HeteroError as error:
            errors.append(error)
            continue
        for probe in found.probes[1:]:
            spaces.check_probe(found.fixed | probe, complete)
        return found
    if errors:
        raise errors[0]
    return Space(space, params, [{}], {}, "what the function suggests")


def _probe(
    function: SpaceFunction,
    trial: optuna.Trial,
    params: Params,
    complete: Callable[[Params], Params],
) -> Space:
    given = _call(function, trial)
    # Optuna's examples return the objective and the metric among the tuned parameters.
    fixed = params | {
        name: value
        for name, value in given.items()
        if name not in trial.params | params and spaces.changes_the_metric(name, given | params)
    }
    if not (tuned := _tuned(given, trial, fixed)):
        raise HeteroError(
            "The function `space` gave no parameters to tune. It should return a dict such as "
            '{"max_depth": trial.suggest_int("max_depth", 3, 10)}.'
        )
    check_parameters(complete(spaces.without_none(fixed | tuned)))
    bounds = [
        tuned | {name: bound}
        for name, each in trial.distributions.items()
        if isinstance(each, IntDistribution | FloatDistribution)
        if name in tuned and tuned[name] == trial.params[name]
        for bound in (each.low, each.high)
    ]
    probes = [spaces.without_none(each) for each in (tuned, *bounds)]
    return Space(function, fixed, probes, trial.distributions, ", ".join(tuned))


def _call(function: SpaceFunction, trial: optuna.Trial) -> Params:
    try:
        given = function(trial)
    except optuna.TrialPruned:
        raise
    except Exception as error:
        raise HeteroError(f"The function `space` raised {type(error).__name__}: {error}") from error
    if given is None:
        return dict(trial.params)
    if not isinstance(given, Mapping):
        raise HeteroError(
            "The function `space` must return a dict of XGBoost's parameters, or nothing, but "
            f"returned a {type(given).__name__}. It only suggests them: the search does the "
            "training."
        )
    return dict(given)


def _tuned(given: Params, trial: optuna.Trial, fixed: Params) -> Params:
    """Leave out what only repeats a fixed parameter, and check the rest's names."""
    repeated = {k for k in given.keys() & fixed.keys() if plain(given[k]) == plain(fixed[k])}
    tuned = {k: v for k, v in given.items() if k not in repeated or k in trial.params}
    spaces.check_names(tuned, fixed)
    for name in (trial.params.keys() - tuned.keys()).intersection(OWN_COLUMNS):
        raise HeteroError(
            f"The function `space` suggests {name!r}, which is not a parameter of XGBoost, and is "
            "the name of another column of `trials`. Choose another name."
        )
    return {name: plain(value) for name, value in tuned.items()}


def plain(value: Any) -> Any:
    """Return a parameter's value as it comes back from a study's storage.

    >>> plain({"a": np.int64(1), "b": (1, -1)})
    {'a': 1, 'b': [1, -1]}
    """

    def convert(each: object) -> object:
        if isinstance(each, np.generic | np.ndarray):
            return each.tolist()
        raise HeteroError(
            f"A parameter must be a number, text, or a list or dict of those, but one is a "
            f"{type(each).__name__}."
        )

    return json.loads(json.dumps(value, default=convert))
