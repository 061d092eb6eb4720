"""Draws a model's diagnostics: precision and recall, calibration, and residuals. No I/O."""

from collections.abc import Mapping
from typing import Any

from prefect_hetero.report.charts import Plot
from prefect_hetero.report.text import count, shortened

_Figures = Mapping[str, Any]


def diagnostic_svgs(diagnostics: _Figures, positive_class: Any) -> dict[str, str]:
    """Return the charts that these diagnostics have figures for, as SVG by name."""
    drawers = {
        "precision_recall": ("Precision-recall curve", _precision_recall),
        "calibration": ("Calibration", _calibration),
        "residuals": ("Residuals", _residuals),
        "residuals_by_prediction": ("Residuals by prediction", _residuals_by_prediction),
    }
    of_class = "" if positive_class is None else f" of class {shortened(positive_class, 16)}"
    return {
        name: draw(diagnostics[key]).svg(name + of_class, _which_rows(diagnostics))
        for key, (name, draw) in drawers.items()
        if key in diagnostics
    }


def _which_rows(diagnostics: _Figures) -> str:
    """Say which rows the figures are from.

    >>> _which_rows({"data": "valid", "rows": 5000, "scored_rows": 1000})
    'valid: a sample of 5,000 rows'
    """
    sample = "a sample of " * (diagnostics["scored_rows"] < diagnostics["rows"])
    return f"{shortened(diagnostics['data'], 14)}: {sample}{count(diagnostics['rows'], 'row')}"


def _precision_recall(curve: _Figures) -> Plot:
    recall, precision, chance = curve["recall"], curve["precision"], curve["positive_share"]
    note = f"Average precision {curve['average_precision']:.3g}; by chance (dashed) {chance:.3g}"
    plot = Plot("Recall", (0, 1), "Precision", (0, min(1.1 * max(precision), 1)), note)
    plot.guide((0, chance), (1, chance))
    # In steps, as average precision is measured: a straight line would overstate the precision.
    steps = zip([0, *recall], recall, precision, strict=False)
    plot.line([(x, y) for start, stop, y in steps for x in (start, stop)])
    return plot


def _calibration(bins: _Figures) -> Plot:
    top = min(1.1 * max(*bins["predicted"], *bins["observed"]), 1)
    note = "A calibrated model follows the dashed line"
    plot = Plot("Predicted probability", (0, top), "Observed frequency", (0, top), note)
    plot.guide((0, 0), (top, top))
    plot.line(list(zip(bins["predicted"], bins["observed"], strict=True)), dots=True)
    return plot


def _residuals(histogram: _Figures) -> Plot:
    edges, percents = histogram["edges"], [100 * share for share in histogram["share"]]
    note = f"Mean {histogram['mean']:.3g}; the bars hold {sum(percents):.0f}% of the rows"
    top = 1.1 * max(percents)
    plot = Plot("Label minus prediction", (edges[0], edges[-1]), "% of rows", (0, top), note)
    plot.bars(edges, percents)
    if edges[0] < 0 < edges[-1]:
        plot.guide((0, 0), (0, top))
    return plot


def _residuals_by_prediction(bins: _Figures) -> Plot:
    at, means = bins["predicted"], bins["mean"]
    lows, highs = (
        [m + side * s for m, s in zip(means, bins["std"], strict=True)] for side in (-1, 1)
    )
    reach, pad = 1.1 * max(-min(lows), max(highs)) or 1, (at[-1] - at[0]) / 30 or 1
    span, note = (at[0] - pad, at[-1] + pad), "The mean, and one standard deviation to each side"
    plot = Plot("Prediction", span, "Label minus prediction", (-reach, reach), note)
    plot.band(at, lows, highs)
    plot.guide((span[0], 0), (span[1], 0))
    plot.line(list(zip(at, means, strict=True)), dots=True)
    return plot
