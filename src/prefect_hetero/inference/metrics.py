"""Metrics as partial results that combine exactly, however the rows are partitioned. No I/O."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# Log loss clips probabilities to this minimum, as XGBoost does.
_MIN_PROBABILITY = 1e-16
_SAMPLE_SIZE = 256


@dataclass(frozen=True)
class Curve:
    """The sorted distinct scores, and the total weight of positive and of negative rows at each."""

    scores: Any
    positive: Any
    negative: Any

    @classmethod
    def of(cls, scores: Any, positive: Any, negative: Any) -> "Curve":
        distinct, inverse = np.unique(scores, return_inverse=True)
        sums = (np.bincount(inverse, weights, len(distinct)) for weights in (positive, negative))
        return cls(distinct, *sums)

    def sample(self) -> tuple[int, Any]:
        """Return the number of scores, and a few that are spread evenly among them."""
        return len(self.scores), self.scores[:: len(self.scores) // _SAMPLE_SIZE + 1].copy()

    def between(self, low: float | None, high: float | None) -> "Curve":
        start = 0 if low is None else np.searchsorted(self.scores, low)
        rows = slice(start, None if high is None else np.searchsorted(self.scores, high))
        return Curve(self.scores[rows], self.positive[rows], self.negative[rows])

    def __sizeof__(self) -> int:
        return int(self.scores.nbytes + self.positive.nbytes + self.negative.nbytes)


def bands(samples: Sequence[tuple[int, Any]], max_scores: int) -> list[tuple[Any, Any]]:
    """Split the range of scores into bands that each hold at most about `max_scores` of them."""
    count = -(-sum(size for size, _ in samples) // max_scores)
    if count <= 1:
        return [(None, None)]
    scores = np.concatenate([sample for _, sample in samples])
    weights = np.concatenate([np.full(len(s), size / max(len(s), 1)) for size, s in samples])
    quantiles = np.arange(1, count) / count
    cuts = np.unique(np.quantile(scores, quantiles, weights=weights, method="inverted_cdf"))
    return list(itertools.pairwise([None, *cuts, None]))


def band_area(curves: Sequence[Curve]) -> tuple[float, float, float]:
    """Return the weight of a band's correctly ordered pairs, its positives and its negatives.

    A tie counts as half a pair.
    """
    fields = ("scores", "positive", "negative")
    curve = Curve.of(*(np.concatenate([getattr(c, name) for c in curves]) for name in fields))
    below = np.cumsum(curve.negative) - curve.negative / 2
    return float(curve.positive @ below), float(curve.positive.sum()), float(curve.negative.sum())


def auc(areas: Sequence[tuple[float, float, float]]) -> tuple[float, float]:
    """Combine the bands, lowest first. Return the AUC (NaN if undefined) and the positive weight.

    >>> auc([band_area([Curve.of([0.1, 0.4, 0.4, 0.8], [0, 1, 0, 1], [1, 0, 1, 0])])])
    (0.875, 2.0)
    """
    pairs = positive = negative = 0.0
    for band_pairs, band_positive, band_negative in areas:
        pairs += band_pairs + band_positive * negative
        positive, negative = positive + band_positive, negative + band_negative
    return pairs / (positive * negative) if positive and negative else np.nan, positive


def row_losses(
    metric: str, labels: Any, scores: Callable[[Literal["value", "probability", "class"]], Any]
) -> Any:
    """Return each row's term of a metric that is a mean.

    `scores` takes "value", "probability" or "class", and returns the rows' scores of that kind.
    """
    if metric == "accuracy":
        return scores("class") == np.round(labels)
    if metric in ("rmse", "mae"):
        errors = abs(scores("value")[:, 0] - labels)
        return errors**2 if metric == "rmse" else errors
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
