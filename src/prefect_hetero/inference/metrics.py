"""Metrics in parts that add up exactly, however the rows are cut. No I/O."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# The least probability that log loss counts, as in XGBoost.
_LEAST = 1e-16
_SAMPLE = 256


@dataclass(frozen=True)
class Curve:
    """Distinct scores in order, and the weight of the positive and negative rows at each."""

    scores: Any
    positive: Any
    negative: Any

    @classmethod
    def of(cls, scores: Any, positive: Any, negative: Any) -> "Curve":
        distinct, places = np.unique(scores, return_inverse=True)
        sums = (np.bincount(places, weights, len(distinct)) for weights in (positive, negative))
        return cls(distinct, *sums)

    def sample(self) -> tuple[int, Any]:
        """Return the number of scores, and a few that are spread evenly among them."""
        return len(self.scores), self.scores[:: len(self.scores) // _SAMPLE + 1].copy()

    def between(self, low: float | None, high: float | None) -> "Curve":
        start = 0 if low is None else np.searchsorted(self.scores, low)
        rows = slice(start, None if high is None else np.searchsorted(self.scores, high))
        return Curve(self.scores[rows], self.positive[rows], self.negative[rows])

    def __sizeof__(self) -> int:
        return int(self.scores.nbytes + self.positive.nbytes + self.negative.nbytes)


def bands(samples: Sequence[tuple[int, Any]], most: int) -> list[tuple[Any, Any]]:
    """Cut the range of scores into bands that each hold about `most` of them, or fewer."""
    count = -(-sum(size for size, _ in samples) // most)
    if count <= 1:
        return [(None, None)]
    scores = np.concatenate([sample for _, sample in samples])
    weights = np.concatenate([np.full(len(s), size / max(len(s), 1)) for size, s in samples])
    shares = np.arange(1, count) / count
    cuts = np.unique(np.quantile(scores, shares, weights=weights, method="inverted_cdf"))
    return list(itertools.pairwise([None, *cuts, None]))


def band_area(curves: Sequence[Curve]) -> tuple[float, float, float]:
    """Return a band's rightly ordered pairs, with ties as halves, its positives and negatives."""
    fields = ("scores", "positive", "negative")
    curve = Curve.of(*(np.concatenate([getattr(c, name) for c in curves]) for name in fields))
    below = np.cumsum(curve.negative) - curve.negative / 2
    return float(curve.positive @ below), float(curve.positive.sum()), float(curve.negative.sum())


def auc(areas: Sequence[tuple[float, float, float]]) -> tuple[float, float]:
    """Join the bands, lowest first. Return the AUC, or NaN if it has none, and the positives.

    >>> auc([band_area([Curve.of([0.1, 0.4, 0.4, 0.8], [0, 1, 0, 1], [1, 0, 1, 0])])])
    (0.875, 2.0)
    """
    pairs = positive = negative = 0.0
    for own_pairs, own_positive, own_negative in areas:
        pairs += own_pairs + own_positive * negative
        positive, negative = positive + own_positive, negative + own_negative
    return pairs / (positive * negative) if positive and negative else np.nan, positive


def row_losses(metric: str, labels: Any, scores: Callable[[str], Any]) -> Any:
    """Return each row's term of a metric that is a mean. `scores` gives "value" and so on."""
    if metric == "accuracy":
        return scores("class") == np.round(labels)
    if metric in ("rmse", "mae"):
        errors = abs(scores("value")[:, 0] - labels)
        return errors**2 if metric == "rmse" else errors
    chances = scores("probability").astype("float64")
    if chances.shape[1] > 1:
        return -np.log(np.maximum(chances[np.arange(len(labels)), labels.astype(int)], _LEAST))
    of_one, of_zero = (np.log(np.maximum(p, _LEAST)) for p in (chances[:, 0], 1 - chances[:, 0]))
    return -(labels * of_one + (1 - labels) * of_zero)
