"""The areas under the ROC and precision-recall curves, by bands of scores. No I/O.

Both need all scores sorted. They are split into bands by value, so that no task sorts them all.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_SAMPLE_SIZE = 256

# The scores from the first value up to, but not including, the second. None is no limit.
Band = tuple[Any, Any]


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

    @classmethod
    def merged(cls, curves: Sequence["Curve"]) -> "Curve":
        fields = ("scores", "positive", "negative")
        return cls.of(*(np.concatenate([getattr(c, name) for c in curves]) for name in fields))

    def sample(self) -> tuple[int, Any]:
        """Return the number of scores, and a few that are spread evenly among them."""
        return len(self.scores), self.scores[:: len(self.scores) // _SAMPLE_SIZE + 1].copy()

    def between(self, low: float | None, high: float | None) -> "Curve":
        start = 0 if low is None else np.searchsorted(self.scores, low)
        rows = slice(start, None if high is None else np.searchsorted(self.scores, high))
        return Curve(self.scores[rows], self.positive[rows], self.negative[rows])

    def weights_above(self, bands: Sequence[Band]) -> Any:
        """Return the positive and the negative weight above each band, as an array's two rows."""
        ends = np.searchsorted(self.scores, [high for _, high in bands[:-1]])
        weights = np.zeros((2, len(self.scores) + 1))
        weights[:, :-1] = self.positive, self.negative
        from_top = np.cumsum(weights[:, ::-1], axis=1)[:, ::-1]
        return from_top[:, [*ends, -1]]

    def __sizeof__(self) -> int:
        return int(self.scores.nbytes + self.positive.nbytes + self.negative.nbytes)


def bands(samples: Sequence[tuple[int, Any]], max_scores: int) -> list[Band]:
    """Split the range of scores into bands that each hold at most about `max_scores` of them."""
    count = -(-sum(size for size, _ in samples) // max_scores)
    if count <= 1:
        return [(None, None)]
    scores = np.concatenate([sample for _, sample in samples])
    weights = np.concatenate([np.full(len(s), size / max(len(s), 1)) for size, s in samples])
    quantiles = np.arange(1, count) / count
    cuts = np.unique(np.quantile(scores, quantiles, weights=weights, method="inverted_cdf"))
    return list(itertools.pairwise([None, *cuts, None]))


class BandAreas(NamedTuple):
    """One band's share of both areas.

    Attributes:
        pairs: The weight of its correctly ordered pairs. A tie counts as half a pair.
        precision: The sum, over its positive rows, of the precision at the row's score.
    """

    pairs: float
    precision: float
    positive: float
    negative: float


def band_areas(curves: Sequence[Curve], above: Sequence[float] = (0, 0)) -> BandAreas:
    """Measure a band, given the positive and the negative weight of all higher scores."""
    curve = Curve.merged(curves)
    below = np.cumsum(curve.negative) - curve.negative / 2
    positive, negative = curve.positive[::-1], curve.negative[::-1]
    counts = positive > 0
    hits, misses = above[0] + np.cumsum(positive)[counts], above[1] + np.cumsum(negative)[counts]
    return BandAreas(
        float(curve.positive @ below),
        float(positive[counts] @ (hits / (hits + misses))),
        float(positive.sum()),
        float(negative.sum()),
    )


def auc(classes: Sequence[Sequence[BandAreas]]) -> float:
    """Return the mean AUC of the classes, weighted by prevalence, or NaN if there is only one.

    Each class has its bands, lowest first.

    >>> auc([[band_areas([Curve.of([0.1, 0.4, 0.4, 0.8], [0, 1, 0, 1], [1, 0, 1, 0])])]])
    0.875
    """
    total = weight = 0.0
    for of_class in classes:
        pairs = positive = negative = 0.0
        for band in of_class:
            pairs += band.pairs + band.positive * negative
            positive, negative = positive + band.positive, negative + band.negative
        if not negative:
            return np.nan
        total, weight = total + pairs / negative, weight + positive
    return total / weight if weight else np.nan


def average_precision(classes: Sequence[Sequence[BandAreas]]) -> float:
    """Return the plain mean over the classes that have positive rows, or NaN if none has."""
    values = [
        sum(band.precision for band in of_class) / positive
        for of_class in classes
        if (positive := sum(band.positive for band in of_class))
    ]
    return sum(values) / len(values) if values else np.nan
