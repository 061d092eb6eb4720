"""The `evaluate` task, which computes a model's metrics on the workers that hold the rows."""

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import xgboost
from dask.delayed import Delayed
from prefect import task
from prefect.blocks.core import Block
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.inference.measuring import (
    LabelledRows,
    Measures,
    PartitionMetrics,
    combine,
    merge_summaries,
    nothing_to_measure,
)
from prefect_hetero.inference.metrics import (
    AREAS,
    CLASS_RATES,
    ERRORS,
    check_metric_name,
    parse_ndcg,
)
from prefect_hetero.inference.prediction import Scorer
from prefect_hetero.inference.user_metrics import UserMetric, name_of
from prefect_hetero.models import diagnostics
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.models.loading import as_model
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.placement.builtin import builtin

_DEFAULT_METRICS = {
    "regression": ["rmse", "mae"],
    "binary": ["auc", "logloss", "accuracy"],
    "multiclass": ["logloss", "accuracy"],
    "ranking": ["ndcg"],
}

Metric = str | Callable[..., float]


@task(cache_policy=NO_CACHE)
@builtin
def evaluate(
    model: Model | xgboost.Booster | str | os.PathLike[str],
    frame: Any,
    *,
    label: Hashable | None = None,
    metrics: Iterable[Metric] | Mapping[str, Metric] | None = None,
    weight: Hashable | None = None,
    group: Hashable | None = None,
    storage: Block | str | None = None,
    missing: float | str | None = None,
) -> dict[str, float]:
    """Return metrics by name, computed exactly over all rows. No rows leave the workers.

    Args:
        model: A `Model`, an `xgboost.Booster`, or the path or URL of either.
        frame: The rows to score, with their labels.
        label: The column of true values. By default, the one that the model was trained on.
        metrics: Any of "rmse", "mae", "mape", "r2", "auc", "aucpr", "logloss", "accuracy",
            "precision", "recall", "f1", "ndcg" and "ndcg@k", and functions that are called as
            scikit-learn's metrics are. A dict gives them names of your own. By default, the usual
            ones for the model.
        weight: The column of row weights.
        group: For NDCG, the column that names each row's query. By default, the one that the
            model was trained with.
        storage: The Block with the credentials for the model's URL.
        missing: The value that means "missing" in the features, for a model from elsewhere that
            was trained with one. Our own models keep theirs.
    """
    model = as_model(model, storage, "evaluate")
    given = InPlace.of(as_dask_frame(frame, "evaluate"))
    chosen = choose_metrics(model, metrics)
    names, own = by_kind(chosen, model, weight is not None)
    is_ranked = any(map(parse_ndcg, names))
    if is_ranked and group is None and not (group := internals_of(model).metadata.group):
        raise HeteroError("NDCG needs to know each row's query. Give its column as `group`.")
    groups = [] if group is None else find([group], dtypes_of(given.frame), "group")
    labelled = _labelled_rows(model, given, label, weight, groups, missing)
    for metric in own:
        log_notice(f"The metric {metric.name!r} is given {metric.arguments()}.")
    measures = Measures.of(names, own, model, weight is not None)
    measure = PartitionMetrics(labelled, measures, groups[0] if is_ranked else None)
    with given.computing():
        built_in, of_user = combine(_measured(measure, labelled, given, groups), names, own, model)
    return {key: of_user[key] if callable(m) else built_in[m] for key, m in chosen.items()}


@task(cache_policy=NO_CACHE)
@builtin
def diagnose(
    model: Model, frame: Any, *, label: Hashable | None, weight: Hashable | None
) -> dict[str, Any]:
    """Return what the model card draws of a model's predictions on these rows."""
    engine = internals_of(model).engine
    if not (score := diagnostics.summarized_score(engine)):
        raise HeteroError(
            "`frame` is for the charts of a binary model's probabilities, or of a regression's "
            f"residuals, but this {engine.purpose} model has neither. Leave `frame` out."
        )
    given = InPlace.of(as_dask_frame(frame, "The model card"))
    labelled = _labelled_rows(model, given, label, weight)
    with given.computing():
        summaries = _measured(functools.partial(labelled.summarize, score=score), labelled, given)
        figures = diagnostics.to_json(merge_summaries(summaries), "given data")
    if not figures:
        raise nothing_to_measure()
    return figures


def choose_metrics(model: Model, given: Any) -> dict[str, Metric]:
    """Check the requested metrics against the model, or take its default ones. Key them by name."""
    engine = internals_of(model).engine
    if engine.purpose == "clustering":
        raise HeteroError(
            "`evaluate` compares predictions with a label, but clusters have none. The inertia of "
            "the training rows is in `model.history`."
        )
    possible = [*ERRORS] * (engine.width == 1)
    possible += [*AREAS] * (engine.width == 1 or "probability" in engine.scores)
    possible += ["logloss"] * ("probability" in engine.scores)
    possible += ["accuracy", *CLASS_RATES] * bool(model.classes) + ["ndcg"] * (engine.width == 1)
    if given is None:
        given = [name for name in _DEFAULT_METRICS[engine.purpose] if name in possible]
    chosen = name_metrics(given)
    names = [metric for metric in chosen.values() if not callable(metric)]
    unsupported = [name for name in names if ("ndcg" if parse_ndcg(name) else name) not in possible]
    if unsupported or not chosen:
        need = (
            f"cannot be measured by {listed(unsupported)}"
            if chosen
            else "needs `metrics` to be named"
        )
        raise HeteroError(
            f"This {engine.purpose} model {need}. `evaluate` has {listed(possible) or 'none'} for "
            "it, and takes functions of your own. For XGBoost's other metrics, give the rows to "
            "`train_xgboost` in `evals`."
        )
    return chosen


def name_metrics(given: Any) -> dict[str, Metric]:
    """Key the requested metrics by name, with the checks that need no model."""
    chosen: dict[str, Metric] = {}
    for key, metric in _named(given):
        if chosen.setdefault(key, metric) != metric:
            raise HeteroError(
                f"Two of the metrics are named {key!r}. Give `metrics` as a dict, with a name for "
                "each."
            )
        if not callable(metric):
            check_metric_name(metric)
    return chosen


def by_kind(
    chosen: Mapping[str, Metric], model: Model, is_weighted: bool
) -> tuple[list[str], list[UserMetric]]:
    """Return the names of the built-in metrics, and the user's own."""
    names = list(dict.fromkeys(each for each in chosen.values() if isinstance(each, str)))
    own = [UserMetric.of(key, m, model, is_weighted) for key, m in chosen.items() if callable(m)]
    return names, own


def _named(given: Any) -> Iterator[tuple[str, Metric]]:
    if isinstance(given, Mapping):
        yield from ((str(key), metric) for key, metric in given.items())
    elif isinstance(given, Iterable) and not isinstance(given, str):
        for each in given:
            yield from _named(each)
    else:
        yield name_of(given) if callable(given) else str(given), given


def _labelled_rows(
    model: Model,
    given: InPlace,
    label: Hashable | None,
    weight: Hashable | None,
    groups: Sequence[Hashable] = (),
    missing: object = None,
) -> LabelledRows:
    """Find and check the columns of the label and the weight, and match the model to the rest."""
    metadata, dtypes = internals_of(model).metadata, dtypes_of(given.frame)
    if label is None and not metadata.label:
        raise HeteroError("This model does not know the name of its label. Give it as `label`.")
    (label,) = find([metadata.label if label is None else label], dtypes, "label")
    weights = [] if weight is None else find([weight], dtypes, "weight")
    if not metadata.classes:
        rule = "label that the model knows as numbers must hold numbers"
        check_numeric(dtypes, [label], rule, "Prepare it as it was for training.")
    check_numeric(dtypes, weights, "weight must be a number", "Choose another column.")
    scorer = Scorer.of(model, given, [label, *weights, *groups], missing)
    return LabelledRows(scorer, label, next(iter(weights), None))


def _measured(
    measure: Callable[[Partition], Any],
    labelled: LabelledRows,
    given: InPlace,
    groups: Sequence[Hashable] = (),
) -> list[Delayed]:
    """Start to measure each partition, and keep the results on the workers."""
    weights = [] if labelled.weight is None else [labelled.weight]
    packed = labelled.scorer.packed(given.frame, [labelled.label, *weights, *groups])
    measured = packed.map_partitions(
        measure, meta=(None, object), enforce_metadata=False, token="evaluate"
    )
    return list(measured.persist().to_delayed(optimize_graph=False))
