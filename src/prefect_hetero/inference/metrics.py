"""The names of the metrics, and those that are sums over rows. No I/O.

The sums combine exactly, however the rows are partitioned.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from prefect_hetero.data.columns import listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.text import did_you_mean

ERRORS = ("rmse", "mae", "mape", "r2")
AREAS = ("auc", "aucpr")
CLASS_RATES = ("precision", "recall", "f1")
NAMES = (*ERRORS, *AREAS, "logloss", "accuracy", *CLASS_RATES, "ndcg")

_LOWER_IS_BETTER = ("rmse", "mae", "mape", "logloss")
_NDCG = re.compile(r"ndcg(?:@([1-9][0-9]{0,8}))?(-?)")
# XGBoost's "ndcg" with no "@k" looks at this many rows of each query, and not at all of them.
_DEFAULT_TOP = 32
# Log loss clips probabilities to this minimum, as XGBoost does.
_MIN_PROBABILITY = 1e-16
# MAPE divides by no less than this, as in scikit-learn.
_MIN_DIVISOR = np.finfo("float64").eps

# Takes "value", "probability", "margin" or "class", and returns the rows' scores of that kind.
Scores = Callable[[Any], Any]
Warn = Callable[[str], None]


class Ndcg(NamedTuple):
    """Which NDCG: of a query's `top` rows, and `if_irrelevant` if it has no relevant row."""

    top: int
    if_irrelevant: float


def parse_ndcg(name: str) -> Ndcg | None:
    """Read XGBoost's name for an NDCG. Return None for any other name.

    >>> parse_ndcg("ndcg@5-"), parse_ndcg("ndcg@0")
    (Ndcg(top=5, if_irrelevant=0.0), None)
    """
    found = _NDCG.fullmatch(name)
    return Ndcg(int(found[1] or _DEFAULT_TOP), 0.0 if found[2] else 1.0) if found else None


def check_metric_name(name: str) -> None:
    """Raise if `evaluate` has no metric of this name."""
    if not (isinstance(name, str) and (name in NAMES or parse_ndcg(name))):
        raise HeteroError(
            f"`evaluate` has no metric {name!r}. "
            + f"{did_you_mean(name, NAMES)} It has {listed(NAMES)} and 'ndcg@k', as in "
            "'ndcg@10'.".lstrip()
        )


def higher_is_better(name: str) -> bool:
    """Return whether a better model has a higher value of one of `evaluate`'s metrics."""
    check_metric_name(name)
    return name not in _LOWER_IS_BETTER


class _Spread(NamedTuple):
    """The labels' weighted mean, and their squared deviations from it.

    The mean is `origin + offset`. Keeping one of the labels as the origin loses no digits when
    they are all large, and gives exactly no deviation when they are all equal.
    """

    origin: float
    offset: float
    squares: float

    @classmethod
    def of(cls, labels: Any, weights: Any) -> "_Spread":
        origin = labels[weights.argmax()]
        shifted = labels - origin
        offset = weights @ shifted / (weights.sum() or 1)
        return cls(float(origin), float(offset), float(weights @ (shifted - offset) ** 2))


@dataclass(frozen=True)
class Sums:
    """What one partition adds to the metrics that are sums over rows.

    Attributes:
        losses: The weighted sum of each row's term, for each metric that has one.
        zeros: How many rows have the label 0, and some weight.
        by_class: For each class, the weight of the rows that are of it, that are predicted as it,
            and that are both; and how many are either.
    """

    rows: int
    weight: float
    losses: dict[str, float]
    zeros: int
    spread: _Spread | None
    by_class: Any

    @classmethod
    def of(
        cls, names: Collection[str], labels: Any, weights: Any, scores: Scores, classes: int
    ) -> Self:
        losses = {
            name: float(weights @ _row_losses(name, labels, scores))
            for name in (*ERRORS, "logloss", "accuracy")
            if name in names
        }
        by_class = None
        if any(name in names for name in CLASS_RATES):
            true, predicted = np.round(labels).astype(int), scores("class").astype(int)
            terms = [(true, weights), (predicted, weights), (true, weights * (true == predicted))]
            terms += [(np.concatenate([true, predicted]), None)]
            by_class = np.array([np.bincount(codes, each, classes) for codes, each in terms])
        zeros = int(np.count_nonzero(weights[labels == 0])) if "mape" in names else 0
        spread = _Spread.of(labels, weights) if "r2" in names else None
        return cls(len(labels), float(weights.sum()), losses, zeros, spread, by_class)


def from_sums(name: str, partitions: Sequence[Sums], is_binary: bool, warn: Warn) -> float:
    """Combine the partitions' sums into one metric."""
    if name in CLASS_RATES:
        return _class_rate(name, sum(each.by_class for each in partitions), is_binary, warn)
    loss = math.fsum(each.losses[name] for each in partitions)
    if name == "r2":
        return _r2(loss, partitions, warn)
    if name == "mape" and (zeros := sum(each.zeros for each in partitions)):
        warn(
            f"MAPE divides by the label, which is 0 in {zeros:,} of the rows, so it can be huge. "
            "Drop those rows, or use 'mae'."
        )
    mean = loss / math.fsum(each.weight for each in partitions)
    return math.sqrt(mean) if name == "rmse" else mean


def _class_rate(name: str, by_class: Any, is_binary: bool, warn: Warn) -> float:
    """Return the positive class's rate, or the mean over those that occur or are predicted."""
    true, predicted, right, _ = by_class[:, [1] if is_binary else by_class[3] > 0]
    divisor, lack = {
        "precision": (predicted, "is predicted as"),
        "recall": (true, "belongs to"),
        "f1": ((true + predicted) / 2, "belongs to or is predicted as"),
    }[name]
    if not divisor.all():
        which = "the positive class" if is_binary else "one of the classes"
        warn(f"No row {lack} {which}, so its {name} is undefined, and counts as 0.")
    return float(np.mean(right / np.where(divisor > 0, divisor, 1)))


def _r2(squared_errors: float, partitions: Sequence[Sums], warn: Warn) -> float:
    if sum(each.rows for each in partitions) < 2:
        warn("R² needs at least two rows, but the data has one, so it is NaN.")
        return math.nan
    weights = np.array([each.weight for each in partitions if each.weight])
    origins, offsets, squares = np.array([each.spread for each in partitions if each.weight]).T
    between = _Spread.of(origins - origins[0] + offsets, weights).squares
    if not (deviations := math.fsum(squares) + between):
        warn("R² is undefined, as all labels are equal. It counts as 0, or as 1 with no error.")
        return float(not squared_errors)
    return 1 - squared_errors / deviations


def _row_losses(metric: str, labels: Any, scores: Scores) -> Any:
    """Return each row's term of a metric that is a mean."""
    if metric == "accuracy":
        return scores("class") == np.round(labels)
    if metric in ERRORS:
        errors = abs(scores("value")[:, 0] - labels)
        if metric == "mape":
            return errors / np.maximum(abs(labels), _MIN_DIVISOR)
        return errors if metric == "mae" else errors**2
    probabilities = scores("probability").astype("float64")
    if probabilities.shape[1] > 1:
        return -np.log(
            np.maximum(probabilities[np.arange(len(labels)), labels.astype(int)], _MIN_PROBABILITY)
        )
    of_one, of_zero = (
        np.log(np.maximum(p, _MIN_PROBABILITY))
        for p in (probabilities[:, 0], 1 - probabilities[:, 0])
    )
    return -(labels * of_one + (1 - labels) * of_zero)
