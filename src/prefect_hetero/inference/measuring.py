"""Measures each partition where it lies, and combines the partial results into metrics."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from dask.sizeof import sizeof

from prefect_hetero.data.columns import listed
from prefect_hetero.data.devices import column_values, moved
from prefect_hetero.data.hashing import hash_values
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.inference import curves, metrics, ranking, user_metrics
from prefect_hetero.inference.curves import Band, Curve
from prefect_hetero.inference.metrics import Scores, Sums
from prefect_hetero.inference.prediction import Scorer
from prefect_hetero.inference.ranking import Queries
from prefect_hetero.inference.user_metrics import Response, UserMetric
from prefect_hetero.models import categories
from prefect_hetero.models.arrays import complete, pack_table, pack_weights
from prefect_hetero.models.diagnostics import Summarized, Summary
from prefect_hetero.models.engines import Engine, Score
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pools import CPU_POOL
from prefect_hetero.run_store.shared import Shared

# No task sorts many more scores than this.
MAX_SORTED = 4_000_000
_MAX_MERGED = 16

_CurveSample = tuple[int, Any]


@dataclass(frozen=True)
class LabelledRows:
    """Scores packed partitions, and reads their labels and weights into host memory."""

    scorer: Scorer
    label: Hashable
    weight: Hashable | None

    def read(self, packed: Partition, needs_classes: bool) -> tuple[Any, Any, Scores]:
        """Return the labels, with classes as their codes, the weights and the scores."""
        model, partition = self.scorer.model.get(), packed["others"]
        engine, (rows, margins) = internals_of(model).engine, self.scorer.inputs(packed)
        scores = scores_from(engine, lambda what: moved(engine.score(rows, what, margins), False))
        labels, weights = self._labels(partition, model, needs_classes), np.ones(len(partition))
        if self.weight is not None:
            # Packing checks the weights, but rounds them to float32.
            pack_weights(partition, self.weight)
            weights = moved(column_values(partition[self.weight], "float64"), on_gpu=False)
        return labels, weights, scores

    def summarize(self, packed: Partition, score: Summarized) -> Summary | None:
        if "data" not in packed:
            return None
        labels, weights, scores = self.read(packed, needs_classes=score == "probability")
        return Summary.of(score, labels, scores(score)[:, 0], weights)

    def _labels(self, partition: Any, model: Model, needs_classes: bool) -> Any:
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
        if needs_classes:
            check_class_numbers(labels, name, model, "Prepare it as it was for training.")
        return labels


def scores_from(engine: Engine, score: Callable[[Score], Any]) -> Scores:
    """Return a function that gives each kind of score, and calls `score` as seldom as it can."""

    @functools.cache
    def scores(what: Response) -> Any:
        if what == "class":
            return engine.classify(scores("value"))
        if what == "probability" and engine.values_are_probabilities:
            return scores("value")
        return score(what)

    return scores


def check_class_numbers(labels: Any, name: Hashable, model: Model, remedy: str) -> None:
    is_multi = internals_of(model).engine.purpose == "multiclass"
    highest = max(len(model.classes), 2) - 1
    if (wrong := (labels < 0) | (labels > highest) | (is_multi & (labels % 1 > 0))).any():
        raise HeteroError(
            f"These metrics need a label from 0 to {highest}, but {name!r} holds "
            f"{labels[wrong][0]:g}. {remedy}"
        )


@dataclass(frozen=True)
class PartialResult:
    """One partition's share of the metrics. Only its sums, and a sample of its curves, leave it.

    Attributes:
        curves: One for each class of a multiclass model, and otherwise one.
        rows: The arrays that the user's functions need, by name.
    """

    sums: Sums | None = None
    curves: list[Curve] = field(default_factory=list)
    queries: Queries | None = None
    rows: dict[str, Any] = field(default_factory=dict)

    def __sizeof__(self) -> int:
        return int(sizeof([self.curves, self.queries, self.rows]))


@dataclass(frozen=True)
class Measures:
    """What to compute from each partition's labels and scores.

    Attributes:
        names: The built-in metrics.
        responses: The kinds of prediction that the user's functions take.
    """

    names: list[str]
    responses: list[Response]
    is_weighted: bool
    exponential_gain: bool

    @classmethod
    def of(
        cls, names: list[str], own: Sequence[UserMetric], model: Model, is_weighted: bool
    ) -> "Measures":
        gain = any(map(metrics.parse_ndcg, names)) and ranking.has_exponential_gain(model)
        return cls(names, sorted({metric.response for metric in own}), is_weighted, gain)

    def needs_classes(self, model: Model) -> bool:
        return bool(self.responses and model.classes) or any(
            name not in metrics.ERRORS and not metrics.parse_ndcg(name) for name in self.names
        )

    def partial_result(
        self, model: Model, label: Hashable, labels: Any, weights: Any, scores: Scores, groups: Any
    ) -> PartialResult:
        """`groups` has the hash of each row's query. Only an NDCG needs it."""
        sums = Sums.of(self.names, labels, weights, scores, len(model.classes))
        pairs = []
        if any(name in metrics.AREAS for name in self.names):
            if internals_of(model).engine.purpose == "multiclass":
                pairs = [(p, labels == code) for code, p in enumerate(scores("probability").T)]
            else:
                pairs = [(scores("value")[:, 0], labels)]
        by_class = [Curve.of(score, weights * hit, weights * (1 - hit)) for score, hit in pairs]
        queries = None
        if any(map(metrics.parse_ndcg, self.names)):
            gains = ranking.gains_of(labels, label, self.exponential_gain)
            queries = Queries.of(groups, scores("value")[:, 0], gains, weights)
        rows: dict[str, Any] = {response: scores(response) for response in self.responses}
        if rows:
            rows |= {"label": labels} | ({"weight": weights} if self.is_weighted else {})
        return PartialResult(sums, by_class, queries, rows)


@dataclass(frozen=True)
class PartitionMetrics:
    """Computes the partial result of one packed partition.

    Attributes:
        group: The column of queries, if an NDCG is among the metrics.
    """

    labelled: LabelledRows
    measures: Measures
    group: Hashable | None

    def __call__(self, packed: Partition) -> PartialResult:
        if "data" not in packed:
            return PartialResult()
        model, groups = self.labelled.scorer.model.get(), None
        rows = self.labelled.read(packed, self.measures.needs_classes(model))
        if self.group is not None:
            groups = hash_values(packed["others"][self.group], self.group, "group")
        return self.measures.partial_result(model, self.labelled.label, *rows, groups)


def combine(
    partitions: Sequence[Delayed], names: Sequence[str], own: Sequence[UserMetric], model: Model
) -> tuple[dict[str, float], dict[str, float]]:
    """Combine the partitions' partial results. Return the built-in metrics, and the user's own."""
    (summaries,) = dask.compute([dask.delayed(_summarize)(each) for each in partitions])
    partitions = [each for each, (sums, _) in zip(partitions, summaries, strict=True) if sums]
    all_sums = [sums for sums, _ in summaries if sums]
    if not sum(sums.weight for sums in all_sums):
        raise nothing_to_measure()
    rows, engine = sum(sums.rows for sums in all_sums), internals_of(model).engine
    for metric in own:
        user_metrics.check_size(metric, rows, engine.width)
    results: dict[str, float] = {}
    if areas := [name for name in names if name in metrics.AREAS]:
        results |= _areas(areas, partitions, [samples for sums, samples in summaries if sums])
    if kinds := {name: kind for name in names if (kind := metrics.parse_ndcg(name))}:
        results |= _ndcgs(kinds, partitions, rows)
    for name in names:
        if name not in results:
            results[name] = metrics.from_sums(name, all_sums, engine.purpose == "binary", warn)
    return results, {metric.name: _call(metric, partitions) for metric in own}


def merge_summaries(summaries: Sequence[Delayed]) -> Summary | None:
    """Merge the partitions' summaries in a tree, so that no task holds many of them."""
    while len(summaries) > 1:
        starts = range(0, len(summaries), _MAX_MERGED)
        summaries = [dask.delayed(Summary.merged)(summaries[i : i + _MAX_MERGED]) for i in starts]
    merged: Summary | None = summaries[0].compute()
    return merged


def nothing_to_measure() -> HeteroError:
    return HeteroError(
        "The data has no rows, or none with any weight, so there is nothing to measure. Check "
        "the path, and any filter before this step."
    )


def _areas(
    names: Sequence[str], partitions: Sequence[Delayed], samples: Sequence[Sequence[_CurveSample]]
) -> dict[str, float]:
    bands = [curves.bands(of_class, MAX_SORTED) for of_class in zip(*samples, strict=True)]
    above = [np.zeros((2, len(of_class))) for of_class in bands]
    if "aucpr" in names and max(map(len, bands)) > 1:
        (each,) = dask.compute([dask.delayed(_weights_above)(one, bands) for one in partitions])
        above = [np.sum(of_class, axis=0) for of_class in zip(*each, strict=True)]
    (areas,) = dask.compute(
        [
            [
                dask.delayed(curves.band_areas)(
                    [dask.delayed(_band)(one, index, *band) for one in partitions], weights
                )
                for band, weights in zip(of_class, above[index].T.tolist(), strict=True)
            ]
            for index, of_class in enumerate(bands)
        ]
    )
    results = {"auc": curves.auc(areas), "aucpr": curves.average_precision(areas)}
    if "auc" in names and math.isnan(results["auc"]):
        warn("AUC needs rows of at least two classes, but the data has one, so it is NaN.")
    if "aucpr" in names and math.isnan(results["aucpr"]):
        warn("No row belongs to the positive class, so aucpr is undefined, and counts as 0.")
        results["aucpr"] = 0.0
    return {name: results[name] for name in names}


def _ndcgs(
    kinds: dict[str, metrics.Ndcg], partitions: Sequence[Delayed], rows: int
) -> dict[str, float]:
    count, tops = -(-rows // MAX_SORTED), [kind.top for kind in kinds.values()]
    (buckets,) = dask.compute(
        [
            dask.delayed(ranking.bucket_sums)(
                [dask.delayed(_bucket)(one, index, count) for one in partitions], tops
            )
            for index in range(count)
        ]
    )
    return {
        name: ranking.ndcg(name, kind, sums, warn)
        for (name, kind), sums in zip(kinds.items(), zip(*buckets, strict=True), strict=True)
    }


def _call(metric: UserMetric, partitions: Sequence[Delayed]) -> float:
    """Pick the function's arrays where they lie, and call it on a CPU worker."""
    (rows,) = dask.persist([dask.delayed(_rows)(one, metric.response) for one in partitions])
    context = current_context()
    with context.using(CPU_POOL).entered() if context else nullcontext():
        # Shared, as the scheduler may lack the function's imports.
        return float(dask.delayed(_user_metric)(Shared(metric), rows).compute())


def _summarize(measured: PartialResult) -> tuple[Sums | None, list[_CurveSample]]:
    return measured.sums, [curve.sample() for curve in measured.curves]


def _weights_above(measured: PartialResult, bands: Sequence[Sequence[Band]]) -> list[Any]:
    return [curve.weights_above(each) for curve, each in zip(measured.curves, bands, strict=True)]


def _band(measured: PartialResult, index: int, low: float | None, high: float | None) -> Curve:
    return measured.curves[index].between(low, high)


def _bucket(measured: PartialResult, index: int, count: int) -> Queries:
    assert measured.queries
    return measured.queries.bucket(index, count)


def _rows(measured: PartialResult, response: Response) -> dict[str, Any]:
    return {
        key: rows for key, rows in measured.rows.items() if key in ("label", "weight", response)
    }


def _user_metric(metric: Shared[UserMetric], partitions: Sequence[dict[str, Any]]) -> float:
    return metric.get()(partitions)
