"""Checks the estimators' parameters, so that cuML and scikit-learn take the same. No I/O."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from prefect_hetero.data.columns import listed
from prefect_hetero.dataset.packing import MOST_CLASSES
from prefect_hetero.dataset.partitions import Facts
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.training.xgboost.parameters import with_objective
from prefect_hetero.utils.text import did_you_mean

# What a value must be, in words and as a test.
Rule = tuple[str, Callable[[Any], bool]]


def _whole(least: int, most: int = 2**31 - 1) -> Rule:
    words = f"of at least {least}" if most == 2**31 - 1 else f"from {least} to {most:,}"
    return f"a whole number {words}", lambda value: type(value) is int and least <= value <= most


def _one_of(*values: Any) -> Rule:
    typed = [(type(value), value) for value in values]
    return " or ".join(map(repr, values)), lambda value: (type(value), value) in typed


def _either(*rules: Rule) -> Rule:
    return ", or ".join(words for words, _ in rules), lambda v: any(test(v) for _, test in rules)


_SHARE: Rule = ("a share such as 0.5", lambda value: type(value) is float and 0 < value <= 1)
_AMOUNT: Rule = ("0 or more", lambda value: type(value) in (int, float) and 0 <= value < 1e38)
_CRITERIA = {"classifier": ("gini", "entropy"), "regressor": ("mse", "poisson")}
_FOREST = {
    "n_estimators": _whole(1),
    "max_depth": _either(_whole(1), _one_of(None)),
    "max_leaves": _either(_whole(2), _one_of(-1)),
    "max_features": _either(_whole(1), _SHARE, _one_of("sqrt", "log2")),
    "max_samples": _SHARE,
    "bootstrap": _one_of(True, False),
    "min_samples_leaf": _whole(1),
    "min_samples_split": _whole(2),
    "min_impurity_decrease": _AMOUNT,
    "split_criterion": _one_of(*_CRITERIA["classifier"], *_CRITERIA["regressor"]),
    "n_bins": _whole(2),
    "max_batch_size": _whole(1),
    "random_state": _whole(0),
}
_KMEANS = {"max_iter": _whole(1), "tol": _AMOUNT, "n_init": _whole(1), "random_state": _whole(0)}


def forest_parameters(given: Any) -> dict[str, Any]:
    # With no limit on depth, a forest is several times the size of its training rows.
    defaults = {"n_estimators": 100, "max_depth": 16, "random_state": 0}
    params = defaults | _checked(given, _FOREST, "A forest")
    if params.get("bootstrap") is False and params.get("max_samples", 1) != 1:
        raise HeteroError("max_samples needs bootstrap. Remove one of the two.")
    return params


def kmeans_parameters(clusters: Any, given: Any) -> dict[str, Any]:
    defaults = {"n_clusters": count("clusters", clusters), "random_state": 0}
    return defaults | _checked(given, _KMEANS, "KMeans")


def count(name: str, value: Any, most: int = 2**31 - 1) -> int:
    return int(_checked({name: value}, {name: _whole(1, most)}, "")[name])


def forest_kind(
    given: str | None, params: Mapping[str, Any], recipe: ModelMetadata, facts: Facts
) -> tuple[str, list[Any]]:
    """Return the kind of forest, and a classifier's classes unless they are 0, 1, 2 and so on."""
    criterion, label = params.get("split_criterion"), repr(recipe.label)
    inferred = "regressor" if "reg:" in with_objective({}, recipe, facts)[0]["objective"] else ""
    implied = next((kind for kind, names in _CRITERIA.items() if criterion in names), None)
    kind = given or implied or inferred or "classifier"
    if implied not in (None, kind):
        raise HeteroError(f"A {kind} splits by {listed(_CRITERIA[kind])}, not by {criterion!r}.")
    if type(most := params.get("max_features")) is int and most > len(recipe.features):
        raise HeteroError(f"max_features is {most}, but there are {len(recipe.features)} features.")
    if kind == "regressor":
        if recipe.classes:
            raise HeteroError(
                f"A regressor needs a label of numbers, but {label} has the classes "
                f"{listed(recipe.classes)}. Train a classifier, or convert the column."
            )
        if criterion == "poisson" and (facts.least < 0 or facts.most == 0):
            raise HeteroError(f"'poisson' needs counts, but {label} goes down to {facts.least:g}.")
        return kind, []
    if facts.labels is None:
        raise HeteroError(
            f"A classifier needs a label of text, or of whole numbers from 0 to "
            f"{MOST_CLASSES - 1}, but {label} holds others, from {facts.least:g} to "
            f"{facts.most:g}. If those are classes, convert it with `astype('category')`."
        )
    classes = recipe.classes or sorted(facts.labels)
    if len(classes) == 1:
        raise HeteroError(
            f"The label {label} is {classes[0]!r} in every row, so there is nothing to learn. "
            "Check the column, and any filter before this step."
        )
    return kind, classes if recipe.classes or classes != list(range(len(classes))) else []


def for_scikit_learn(params: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a forest's parameters. scikit-learn tries every split, so it has no bins.

    >>> for_scikit_learn({"split_criterion": "mse", "max_leaves": -1, "n_bins": 8, "max_depth": 3})
    {'criterion': 'squared_error', 'max_depth': 3}
    """
    names = {"split_criterion": "criterion", "max_leaves": "max_leaf_nodes"}
    usual = [("max_leaves", -1), ("max_samples", 1)]
    return {
        names.get(name, name): "squared_error" if value == "mse" else value
        for name, value in params.items()
        if name not in ("n_bins", "max_batch_size") and (name, value) not in usual
    }


def _checked(given: Any, rules: Mapping[str, Rule], taker: str) -> dict[str, Any]:
    if not isinstance(given or {}, Mapping):
        raise HeteroError(f"`params` must be a dict, but is a {type(given).__name__}.")
    params = {name: _plain(value) for name, value in (given or {}).items()}
    for name, value in params.items():
        if name not in rules:
            hint = did_you_mean(name, rules) or f"It has {', '.join(rules)}."
            raise HeteroError(f"{taker} has no parameter {name!r}. {hint}")
        if not rules[name][1](value):
            raise HeteroError(f"{name} must be {rules[name][0]}, not {value!r}.")
    return params


def _plain(value: Any) -> Any:
    """cuML tells a count from a share by Python's own types, and not by NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)
