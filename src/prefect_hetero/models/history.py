"""A training's evaluation history: metrics by round, and early stopping. No I/O."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

History = dict[str, dict[str, list[float]]]

_HIGHER_IS_BETTER = ("auc", "aucpr", "pre", "map", "ndcg", "ams", "interval-regression-accuracy")


def is_maximized(metric: str, maximize: bool | None = None) -> bool:
    """Return whether a high value is good. Unless `maximize` says so, the name decides."""
    by_name = metric.partition("@")[0].rstrip("-") in _HIGHER_IS_BETTER
    return by_name if maximize is None else maximize


def best_round(history: History, maximize: bool | None = None) -> tuple[int, float]:
    """Return the first round with the best value of the last set's last metric, as XGBoost does.

    >>> best_round({"valid": {"logloss": [3, 2, 1], "auc": [0.6, 0.8, 0.8]}})
    (1, 0.8)
    """
    metric, values = list(list(history.values())[-1].items())[-1]
    losses = np.array(values, "float64") * (-1 if is_maximized(metric, maximize) else 1)
    best = int(np.where(np.isnan(losses), np.inf, losses).argmin())
    return best, values[best]


def has_stalled(history: History, patience: int | None, maximize: bool | None = None) -> bool:
    """Return whether the last `patience` rounds brought no improvement."""
    if not (patience and history):
        return False
    return rounds_in(history) - 1 - best_round(history, maximize)[0] >= patience


def rounds_in(history: History) -> int:
    return max(
        (len(values) for metrics in history.values() for values in metrics.values()), default=0
    )


def scores_at(history: Mapping[str, Mapping[str, Sequence[float]]], index: int) -> str:
    """Format one round's metrics, as in "valid auc 0.8307"."""
    return ", ".join(
        f"{name} {metric} {values[index]:.4g}"
        for name, metrics in history.items()
        for metric, values in metrics.items()
    )


def to_json(history: History) -> dict[str, dict[str, list[float | str]]]:
    """Convert a history for JSON, which has no NaN or infinity: those become strings."""
    return {
        name: {metric: [v if math.isfinite(v) else str(v) for v in vs] for metric, vs in by.items()}
        for name, by in history.items()
    }


def from_json(
    stored: Mapping[str, Mapping[str, Sequence[float | str]]], rounds: int | None = None
) -> History:
    return {
        name: {metric: [float(value) for value in values[:rounds]] for metric, values in by.items()}
        for name, by in stored.items()
    }
