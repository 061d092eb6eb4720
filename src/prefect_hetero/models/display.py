"""How a notebook shows a model. No I/O."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect_hetero.models.history import History
from prefect_hetero.models.internals import ModelInternals
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.utils.notebook_html import Markup, bar, escaped, paragraph, side_by_side, table

_MAX_ROWS = 12
_MAX_NAMES = 8
_CURVE_POINTS = 60
_KINDS = {"xgboost": "XGBoost", "forest": "Random forest", "kmeans": "K-means"}
_PURPOSES = {"binary": "binary classification", "multiclass": "multiclass classification"}


def model_html(model: Any) -> str:
    """Describe a `Model`, in a bounded amount of HTML: its features, metrics and parameters."""
    internals, booster = model.__hetero_internals__(), getattr(model, "booster", None)
    engine, metadata = internals.engine, internals.metadata
    purpose = _PURPOSES.get(engine.purpose, engine.purpose)
    title = f"{_KINDS.get(engine.kind, engine.kind)} model for {purpose}"
    facts = {
        "Label": metadata.label,
        "Classes": _some(model.classes),
        "Features": f"{len(metadata.features):,}",
        "Training rows": metadata.rows and f"{metadata.rows:,}",
        "Trained on": {"cuda": "GPU", "cpu": "CPU"}.get(metadata.device),
        **_size(internals),
    }
    best_score = None if booster is None else booster.attr("best_score")
    importance = {} if booster is None else _importance(booster, metadata.features)
    tables = [
        _bounded(["Model", ""], [[name, value] for name, value in facts.items() if value]),
        _features(metadata, importance),
        _bounded(["Data", "Metric", "Value", "By round"], _metrics(model.history, best_score)),
        _bounded(["Parameter", "Value"], list(metadata.parameters.items())),
        _bounded(["Note", "Value"], list(model.notes.items())),
    ]
    return f"<div>{paragraph(Markup(f'<b>{escaped(title)}</b>'))}{side_by_side(tables)}</div>"


def _size(internals: ModelInternals) -> dict[str, str]:
    kind, estimator = internals.engine.kind, internals.engine.estimator
    if kind == "kmeans":
        return {"Clusters": f"{len(estimator):,}"}
    if kind == "forest":
        return {"Trees": f"{estimator.num_tree:,}"}
    best = estimator.attr("best_iteration")
    return {
        "Rounds": f"{internals.rounds:,}",
        "Best round": best and f"{int(best) + 1:,}",
    }


def _importance(booster: Any, features: list[str]) -> dict[str, float]:
    """Return each feature's share of the gain up to the best round. A linear model has none."""
    keys = booster.feature_names or [f"f{index}" for index in range(len(features))]
    # XGBoost's errors are ValueErrors.
    with suppress(ValueError):
        if (best := booster.attr("best_iteration")) and int(best) < booster.num_boosted_rounds():
            booster = booster[: int(best) + 1]
        gains = booster.get_score(importance_type="total_gain")
        if 0 < (total := sum(gains.values())) < math.inf:
            return {n: gains.get(key, 0) / total for n, key in zip(features, keys, strict=True)}
    return {}


def _features(metadata: ModelMetadata, importance: dict[str, float]) -> Markup:
    names = sorted(metadata.features, key=lambda name: -importance.get(name, 0))
    rows: list[list[object]] = []
    for name in names[:_MAX_ROWS]:
        levels = len(metadata.categories.get(name, ()))
        kind = f"{levels:,} categor{'y' if levels == 1 else 'ies'}"
        rows.append([name, kind if levels else metadata.types.get(name, "number")])
        if importance:
            rows[-1] += [f"{importance[name]:.1%}", bar(importance[name] / importance[names[0]])]
    header = ["Feature", "Type", *(["Share of gain", ""] if importance else [])]
    return table(header, rows, _more(len(names)))


def _metrics(history: History, best_score: str | None) -> list[list[object]]:
    """Give each metric at the round that the model scores with: the best one, or else the last."""
    curves = [(name, *each) for name, by in history.items() for each in by.items() if each[1]]
    # Early stopping follows the last curve. A continued model's history may lack its first rounds.
    watched, at = curves[-1][2] if curves else [], -1
    if best_score and float(best_score) in watched:
        at = watched.index(float(best_score)) - len(watched)
    return [
        [name, metric, f"{values[max(at, -len(values))]:.5g}", _curve(values)]
        for name, metric, values in curves
    ]


def _curve(values: Sequence[float]) -> Markup:
    step = math.ceil(len(values) / _CURVE_POINTS)
    points = [value for value in [*values[:-1:step], values[-1]] if math.isfinite(value)]
    if len(points) < 2:
        return Markup()
    low, span = min(points), (max(points) - min(points)) or 1
    path = " ".join(
        f"{120 * index / (len(points) - 1):.1f},{19 - 18 * (value - low) / span:.1f}"
        for index, value in enumerate(points)
    )
    return Markup(
        '<svg width="120" height="20" style="display:block">'
        f'<polyline points="{path}" fill="none" stroke="#3b82f6" stroke-width="1.5"/></svg>'
    )


def _bounded(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Markup:
    return table(header, rows[:_MAX_ROWS], _more(len(rows)))


def _more(rows: int) -> str:
    return f"and {rows - _MAX_ROWS:,} more" if rows > _MAX_ROWS else ""


def _some(names: Sequence[object]) -> str:
    shown = ", ".join(map(str, names[:_MAX_NAMES]))
    return f"{len(names):,}: {shown}, …" if len(names) > _MAX_NAMES else shown
