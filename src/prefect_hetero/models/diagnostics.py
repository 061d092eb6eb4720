"""A small summary of a model's predictions on labelled rows, for the model card. No I/O.

Each batch of rows gives histograms of a bounded size, which are merged into the figures that
`ModelMetadata.diagnostics` holds.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from prefect_hetero.models.boosters import XGBoostEngine
from prefect_hetero.models.engines import Engine

# The score that is summarized: a binary model's probability, or a regression's value.
Summarized = Literal["probability", "value"]

# A bin is a float32 without this many of its last bits, which leaves it 1/2048 of its size wide.
_DROPPED_BITS = 12
_MAX_LOGIT = 100
_RECALL_STEPS, _CALIBRATION_BINS, _RESIDUAL_BARS, _PREDICTION_BINS = 50, 10, 40, 20
# The histogram of residuals leaves out this share of the rows on each side.
_TAIL = 0.005


def summarized_score(engine: Engine) -> Summarized | None:
    """Return the score to summarize, or None for a model that has none of these charts."""
    if engine.purpose == "binary":
        return "probability" if "probability" in engine.scores else None
    is_survival = isinstance(engine, XGBoostEngine) and engine.objective.startswith("survival:")
    is_regression = engine.purpose == "regression" and engine.width == 1
    return "value" if is_regression and not is_survival else None


@dataclass(frozen=True)
class _Histogram:
    """Sums over the rows of each bin. It needs no range in advance, and outliers do not blur it.

    Attributes:
        values: The weighted mean of each bin's values, in ascending order.
        sums: The bins' weights, and then one array for each other quantity.
    """

    values: Any
    sums: Any

    @classmethod
    def of(cls, values: Any, sums: Sequence[Any]) -> "_Histogram":
        """Bin the values by their distance from the median. Bins widen with that distance."""
        centre = np.median(values[:: len(values) // 1000 + 1]) if len(values) else 0
        distances = values - centre
        bins = (distances.astype("float32").view("uint32") >> _DROPPED_BITS).astype(np.intp)
        used = np.flatnonzero(np.bincount(bins, sums[0]))
        moments, *totals = (np.bincount(bins, each)[used] for each in (distances * sums[0], *sums))
        order = np.argsort(means := centre + moments / totals[0])
        return cls(means[order], np.array(totals)[:, order])

    @classmethod
    def merged(cls, many: Sequence["_Histogram"]) -> "_Histogram":
        values = np.concatenate([each.values for each in many])
        return cls.of(values, list(np.concatenate([each.sums for each in many], axis=1)))


@dataclass(frozen=True)
class Summary:
    """The predictions for some rows.

    Attributes:
        by_prediction: For probabilities, the weight and the positive weight by the logit, which
            tells scores near 0 apart. For values, the weight, residuals and their squares.
        by_residual: For values only, the weight.
    """

    rows: int
    by_prediction: _Histogram
    by_residual: _Histogram | None

    @classmethod
    def of(cls, score: Summarized, labels: Any, predicted: Any, weights: Any) -> "Summary":
        """Summarize NumPy arrays. Raise ValueError if a prediction is not finite."""
        labels, predicted, weights = (
            np.asarray(a, "float64") for a in (labels, predicted, weights)
        )
        if not np.isfinite(predicted).all():
            raise ValueError("some of the model's predictions are not finite")
        if score == "probability":
            with np.errstate(divide="ignore"):
                logits = np.log(predicted / (1 - predicted)).clip(-_MAX_LOGIT, _MAX_LOGIT)
            return cls(len(labels), _Histogram.of(logits, [weights, weights * labels]), None)
        residuals = labels - predicted
        sums = [weights, weights * residuals, weights * residuals**2]
        return cls(len(labels), _Histogram.of(predicted, sums), _Histogram.of(residuals, [weights]))

    @classmethod
    def merged(cls, many: Sequence["Summary | None"]) -> "Summary | None":
        """Merge summaries. None stands for one of no rows."""
        present = [each for each in many if each]
        if len(present) < 2:
            return next(iter(present), None)
        residuals = [each.by_residual for each in present if each.by_residual]
        return cls(
            sum(each.rows for each in present),
            _Histogram.merged([each.by_prediction for each in present]),
            _Histogram.merged(residuals) if residuals else None,
        )


def to_json(summary: Summary | None, data: str, rows: int | None = None) -> dict[str, Any]:
    """Return the diagnostics as strict JSON. There are none if no row has any weight.

    Args:
        data: The name of the set that was summarized, such as "valid".
        rows: How many rows it has, if the summary may be of a sample of them.
    """
    if summary is None or not len(summary.by_prediction.values):
        return {}
    figures = {"data": data, "rows": rows or summary.rows, "scored_rows": summary.rows}
    if summary.by_residual:
        charts = {
            "residuals": _residuals(summary.by_residual),
            "residuals_by_prediction": _residuals_by_prediction(summary.by_prediction),
        }
    else:
        weights, positive = summary.by_prediction.sums
        scores = 1 / (1 + np.exp(-summary.by_prediction.values))
        charts = {"calibration": _calibration(scores, weights, positive)}
        if positive.any():
            charts = {"precision_recall": _precision_recall(weights, positive), **charts}
    text = json.dumps(figures | charts, default=np.ndarray.tolist, allow_nan=False)
    return dict(json.loads(text, parse_float=lambda number: float(f"{float(number):.9g}")))


def _precision_recall(weights: Any, positive: Any) -> dict[str, Any]:
    """Return the first point of the curve that reaches each step of recall."""
    hits = np.cumsum(positive[::-1])
    precision, recall = hits / np.cumsum(weights[::-1]), hits / hits[-1]
    steps = np.arange(1, _RECALL_STEPS + 1) / _RECALL_STEPS
    points = np.unique(np.searchsorted(recall, steps))
    return {
        "precision": precision[points],
        "recall": recall[points],
        "average_precision": float(positive[::-1] @ precision / hits[-1]),
        "positive_share": float(hits[-1] / weights.sum()),
    }


def _calibration(scores: Any, weights: Any, positive: Any) -> dict[str, Any]:
    # With bins of equal weight alone, rare positives would all lie in the last one.
    expected = weights * scores
    sizes = weights / weights.sum() + expected / expected.sum()
    total, predicted, observed = _regrouped(sizes, _CALIBRATION_BINS, weights, expected, positive)
    return {
        "predicted": predicted / total,
        "observed": observed / total,
        "share": total / sum(total),
    }


def _residuals(histogram: _Histogram) -> dict[str, Any]:
    values, shares = histogram.values, histogram.sums[0] / histogram.sums[0].sum()
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL], weights=shares, method="inverted_cdf")
    # The bars need some width, even if the residuals are all equal.
    pad = max((high - low) / 100, abs(high) / 1e5) or 0.5
    bars, edges = np.histogram(values, _RESIDUAL_BARS, (low - pad, high + pad), weights=shares)
    return {"edges": edges, "share": bars, "mean": float(shares @ values)}


def _residuals_by_prediction(histogram: _Histogram) -> dict[str, Any]:
    weights, *sums = histogram.sums
    total, *sums = _regrouped(weights, _PREDICTION_BINS, weights, weights * histogram.values, *sums)
    predicted, mean, squares = (each / total for each in sums)
    return {"predicted": predicted, "mean": mean, "std": np.sqrt((squares - mean**2).clip(0))}


def _regrouped(sizes: Any, count: int, *quantities: Any) -> list[Any]:
    """Sum each quantity over at most `count` runs of bins, which have about equal total sizes."""
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    _, starts = np.unique((middles * count).astype(int).clip(max=count - 1), return_index=True)
    return [np.add.reduceat(each, starts) for each in quantities]
