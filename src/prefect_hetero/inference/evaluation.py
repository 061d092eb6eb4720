"""The `evaluate` task, which computes a model's metrics on the workers that hold the rows."""

import functools
import math
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import dask
import numpy as np
import xgboost
from dask.delayed import Delayed
from prefect import task
from prefect.blocks.core import Block
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import column_values, moved
from prefect_hetero.dataset.packing import complete, pack_table, pack_weights
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.inference import metrics as formulas
from prefect_hetero.inference.metrics import Curve
from prefect_hetero.inference.prediction import Scorer
from prefect_hetero.models import categories
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.models.engines import Score
from prefect_hetero.models.loading import as_model
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.placement.builtin import builtin

# AUC needs all scores sorted. They are split into bands by value, so that no task sorts many more
# than this.
_BAND_SCORES = 4_000_000
_DEFAULT_METRICS = {
    "regression": ["rmse", "mae"],
    "binary": ["auc", "logloss", "accuracy"],
    "multiclass": ["logloss", "accuracy"],
}

# One partition's partial result: a weighted sum for each metric that is a mean, the total under
# "weight", and a curve per class for AUC.
PartialResult = tuple[dict[str, float], list[Curve]]


@task(cache_policy=NO_CACHE)
@builtin
def evaluate(
    model: Model | xgboost.Booster | str | os.PathLike[str],
    frame: Any,
    *,
    label: Hashable | None = None,
    metrics: Iterable[str] | None = None,
    weight: Hashable | None = None,
    storage: Block | str | None = None,
) -> dict[str, float]:
    """Return metrics by name, computed exactly over all rows. Only sums leave the workers.

    Args:
        model: A `Model`, an `xgboost.Booster`, or the path or URL of either.
        frame: The rows to score, with their labels.
        label: The column of true values. By default, the one that the model was trained on.
        metrics: Any of "rmse", "mae", "auc", "logloss" and "accuracy". By default, the usual
            ones for the model.
        weight: The column of row weights.
        storage: The Block with the credentials for the model's URL.
    """
    model = as_model(model, storage, "evaluate")
    given = InPlace.of(as_dask_frame(frame, "evaluate"))
    names, dtypes = choose_metrics(model, metrics), dtypes_of(given.frame)
    metadata = internals_of(model).metadata
    if label is None and not metadata.label:
        raise HeteroError("This model does not know the name of its label. Give it as `label`.")
    (label,) = find([metadata.label if label is None else label], dtypes, "label")
    weights = [] if weight is None else find([weight], dtypes, "weight")
    if not metadata.classes:
        rule = "label that the model knows as numbers must hold numbers"
        check_numeric(dtypes, [label], rule, "Prepare it as it was for training.")
    check_numeric(dtypes, weights, "weight must be a number", "Choose another column.")
    scorer = Scorer.of(model, given, [label, *weights])
    measure = _PartitionMetrics(scorer, names, label, next(iter(weights), None))

    with given.computing():
        measured = scorer.packed(given.frame, [label, *weights]).map_partitions(
            measure, meta=(None, object), enforce_metadata=False, token="evaluate"
        )
        return _add_up(measured.persist().to_delayed(optimize_graph=False), names, _BAND_SCORES)


def choose_metrics(model: Model, given: Iterable[str] | None) -> list[str]:
    """Check the requested metrics against the model, or return its default ones."""
    engine = internals_of(model).engine
    if engine.purpose == "clustering":
        raise HeteroError(
            "`evaluate` compares predictions with a label, but clusters have none. The inertia of "
            "the training rows is in `model.history`."
        )
    possible = ["rmse", "mae"] * (engine.width == 1)
    possible += ["auc"] * (engine.width == 1 or "probability" in engine.scores)
    possible += ["logloss"] * ("probability" in engine.scores) + ["accuracy"] * bool(model.classes)
    if given is None:
        names = [name for name in _DEFAULT_METRICS.get(engine.purpose, ()) if name in possible]
    else:
        names = list(dict.fromkeys([given] if isinstance(given, str) else given))
    unsupported = [name for name in names if name not in possible]
    if unsupported or not names:
        need = (
            f"cannot be measured by {listed(unsupported)}"
            if names
            else "needs `metrics` to be named"
        )
        raise HeteroError(
            f"This {engine.purpose} model {need}. `evaluate` has {listed(possible) or 'none'} for "
            "it. For XGBoost's other metrics, give the rows to `train_xgboost` in `evals`."
        )
    return names


@dataclass(frozen=True)
class _PartitionMetrics:
    """Computes the partial result of one packed partition."""

    scorer: Scorer
    metrics: list[str]
    label: Hashable
    weight: Hashable | None

    def __call__(self, packed: Partition) -> PartialResult:
        if "data" not in packed:
            return {}, []
        model, partition = self.scorer.model.get(), packed["others"]
        engine, (rows, margins) = internals_of(model).engine, self.scorer.inputs(packed)

        @functools.cache
        def scores(what: Score | Literal["class"]) -> Any:
            if what == "class":
                return engine.classify(scores("value"))
            if what == "probability" and engine.values_are_probabilities:
                return scores("value")
            return moved(engine.score(rows, what, margins), on_gpu=False)

        labels, weights = self._labels(partition, model), np.ones(len(partition))
        if self.weight is not None:
            weights = moved(pack_weights(partition, self.weight), False).astype("float64")
        sums = {"weight": float(weights.sum())}
        for name in set(self.metrics) - {"auc"}:
            sums[name] = float(weights @ formulas.row_losses(name, labels, scores))
        if "auc" not in self.metrics:
            return sums, []
        if engine.purpose == "multiclass":
            pairs = [(p, labels == code) for code, p in enumerate(scores("probability").T)]
        else:
            pairs = [(scores("value")[:, 0], labels)]
        return sums, [
            Curve.of(score, weights * is_positive, weights * (1 - is_positive))
            for score, is_positive in pairs
        ]

    def _labels(self, partition: Any, model: Model) -> Any:
        column, name = partition[self.label], self.label
        if classes := internals_of(model).metadata.classes:
            codes, found = categories.learn(column, name)
            complete(codes[:, None], [name], "label")
            if unknown := categories.absent(found, classes):
                raise HeteroError(
                    f"The label {name!r} holds {listed(unknown)}, but the model knows only the "
                    f"classes {listed(classes)}. Drop those rows, or train on that class too."
                )
            return moved(categories.translate(codes, found, classes), False).astype("float64")
        complete(pack_table(partition, [name], "label"), [name], "label")
        labels = moved(column_values(column, "float64"), on_gpu=False)
        is_multi = internals_of(model).engine.purpose == "multiclass"
        highest = max(len(model.classes), 2) - 1
        wrong = (labels < 0) | (labels > highest) | (is_multi & (labels % 1 > 0))
        if wrong.any() and set(self.metrics) - {"rmse", "mae"}:
            raise HeteroError(
                f"These metrics need a label from 0 to {highest}, but {name!r} holds "
                f"{labels[wrong][0]:g}. Prepare it as it was for training."
            )
        return labels


def _add_up(partitions: Sequence[Any], names: list[str], band_scores: int) -> dict[str, float]:
    """Combine the partitions' partial results, which are Dask delayed objects, into metrics."""
    (summaries,) = dask.compute([dask.delayed(_summarize)(each) for each in partitions])
    nonempty = [each for each, (sums, _) in zip(partitions, summaries, strict=True) if sums]
    summaries = [summary for summary in summaries if summary[0]]
    if not (total := sum(sums["weight"] for sums, _ in summaries)):
        raise HeteroError(
            "The data has no rows, or none with any weight, so there is nothing to measure. Check "
            "the path, and any filter before this step."
        )
    results = {}
    for name in names:
        if name == "auc":
            results[name] = _auc(nonempty, [samples for _, samples in summaries], band_scores)
        else:
            mean = math.fsum(sums[name] for sums, _ in summaries) / total
            results[name] = math.sqrt(mean) if name == "rmse" else mean
    return results


def _auc(
    partitions: Sequence[Delayed], samples: Sequence[Sequence[tuple[int, Any]]], band_scores: int
) -> float:
    """Return the AUC. For several classes it is one-vs-rest, weighted by prevalence."""
    areas = [
        [
            dask.delayed(formulas.band_area)(
                [dask.delayed(_band)(each, index, *band) for each in partitions]
            )
            for band in formulas.bands(of_class, band_scores)
        ]
        for index, of_class in enumerate(zip(*samples, strict=True))
    ]
    present = [(area, n) for area, n in map(formulas.auc, *dask.compute(areas)) if n]
    if not present or math.isnan(present[0][0]):
        warn("AUC needs rows of at least two classes, but the data has one, so it is NaN.")
        return math.nan
    return sum(area * n for area, n in present) / sum(n for _, n in present)


def _summarize(measured: PartialResult) -> tuple[dict[str, float], list[tuple[int, Any]]]:
    """Return a partition's sums, with only a sample of each curve."""
    return measured[0], [curve.sample() for curve in measured[1]]


def _band(measured: PartialResult, index: int, low: float | None, high: float | None) -> Curve:
    return measured[1][index].between(low, high)
