"""Checks the estimators' parameters, so that cuML and scikit-learn accept the same ones. No I/O."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from prefect_hetero.data.columns import listed
from prefect_hetero.dataset.classes import MAX_CLASSES
from prefect_hetero.dataset.partitions import Statistics
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.training.xgboost.parameters import with_objective
from prefect_hetero.utils.text import did_you_mean

# What a value must be, in words and as a test.
Rule = tuple[str, Callable[[Any], bool]]


def _integer(minimum: int, maximum: int = 2**31 - 1) -> Rule:
    words = f"of at least {minimum}" if maximum == 2**31 - 1 else f"from {minimum} to {maximum:,}"
    return (
        f"a whole number {words}",
        lambda value: type(value) is int and minimum <= value <= maximum,
    )


def _one_of(*values: Any) -> Rule:
    typed = [(type(value), value) for value in values]
    return " or ".join(map(repr, values)), lambda value: (type(value), value) in typed


def _either(*rules: Rule) -> Rule:
    return ", or ".join(words for words, _ in rules), lambda v: any(test(v) for _, test in rules)


_FRACTION: Rule = ("a fraction such as 0.5", lambda value: type(value) is float and 0 < value <= 1)
_NON_NEGATIVE: Rule = ("0 or more", lambda value: type(value) in (int, float) and 0 <= value < 1e38)
_CRITERIA = {"classifier": ("gini", "entropy"), "regressor": ("mse", "poisson")}
_FOREST = {
    "n_estimators": _integer(1),
    "max_depth": _either(_integer(1), _one_of(None)),
    "max_leaves": _either(_integer(2), _one_of(-1)),
    "max_features": _either(_integer(1), _FRACTION, _one_of("sqrt", "log2")),
    "max_samples": _FRACTION,
    "bootstrap": _one_of(True, False),
    "min_samples_leaf": _integer(1),
    "min_samples_split": _integer(2),
    "min_impurity_decrease": _NON_NEGATIVE,
    "split_criterion": _one_of(*_CRITERIA["classifier"], *_CRITERIA["regressor"]),
    "n_bins": _integer(2),
    "max_batch_size": _integer(1),
    "random_state": _integer(0),
}
_KMEANS = {
    "max_iter": _integer(1),
    "tol": _NON_NEGATIVE,
    "n_init": _integer(1),
    "random_state": _integer(0),
}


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


def count(name: str, value: Any, maximum: int = 2**31 - 1) -> int:
    return int(_checked({name: value}, {name: _integer(1, maximum)}, "")[name])


def forest_kind(
    given: str | None, params: Mapping[str, Any], metadata: ModelMetadata, statistics: Statistics
) -> tuple[str, list[Any]]:
    """Return the kind of forest, and a classifier's classes unless they are 0, 1, 2 and so on."""
    criterion, label = params.get("split_criterion"), repr(metadata.label)
    inferred = (
        "regressor" if "reg:" in with_objective({}, metadata, statistics)[0]["objective"] else ""
    )
    implied = next((kind for kind, names in _CRITERIA.items() if criterion in names), None)
    kind = given or implied or inferred or "classifier"
    if implied not in (None, kind):
        raise HeteroError(f"A {kind} splits by {listed(_CRITERIA[kind])}, not by {criterion!r}.")
    if type(maximum := params.get("max_features")) is int and maximum > len(metadata.features):
        raise HeteroError(
            f"max_features is {maximum}, but there are {len(metadata.features)} features."
        )
    if kind == "regressor":
        if metadata.classes:
            raise HeteroError(
                f"A regressor needs a label of numbers, but {label} has the classes "
                f"{listed(metadata.classes)}. Train a classifier, or convert the column."
            )
        if criterion == "poisson" and (statistics.min_label < 0 or statistics.max_label == 0):
            raise HeteroError(
                f"'poisson' needs counts, but {label} goes down to {statistics.min_label:g}."
            )
        return kind, []
    if statistics.labels is None:
        raise HeteroError(
            f"A classifier needs a label of text, or of whole numbers from 0 to "
            f"{MAX_CLASSES - 1}, but {label} holds others, from {statistics.min_label:g} to "
            f"{statistics.max_label:g}. If those are classes, convert it with `astype('category')`."
        )
    classes = metadata.classes or sorted(statistics.labels)
    if len(classes) == 1:
        raise HeteroError(
            f"The label {label} is {classes[0]!r} in every row, so there is nothing to learn. "
            "Check the column, and any filter before this step."
        )
    return kind, classes if metadata.classes or classes != list(range(len(classes))) else []


def for_scikit_learn(params: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a forest's parameters. scikit-learn tries every split, so it has no bins.

    >>> for_scikit_learn({"split_criterion": "mse", "max_leaves": -1, "n_bins": 8, "max_depth": 3})
    {'criterion': 'squared_error', 'max_depth': 3}
    """
    names = {"split_criterion": "criterion", "max_leaves": "max_leaf_nodes"}
    defaults = [("max_leaves", -1), ("max_samples", 1)]
    return {
        names.get(name, name): "squared_error" if value == "mse" else value
        for name, value in params.items()
        if name not in ("n_bins", "max_batch_size") and (name, value) not in defaults
    }


def _checked(given: Any, rules: Mapping[str, Rule], estimator: str) -> dict[str, Any]:
    if not isinstance(given or {}, Mapping):
        raise HeteroError(f"`params` must be a dict, but is a {type(given).__name__}.")
    params = {name: _as_builtin(value) for name, value in (given or {}).items()}
    for name, value in params.items():
        if name not in rules:
            hint = did_you_mean(name, rules) or f"It has {', '.join(rules)}."
            raise HeteroError(f"{estimator} has no parameter {name!r}. {hint}")
        if not rules[name][1](value):
            raise HeteroError(f"{name} must be {rules[name][0]}, not {value!r}.")
    return params


def _as_builtin(value: Any) -> Any:
    """cuML distinguishes a count from a fraction by Python's own types, and not by NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)
