"""The `cross_validate` task."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.dataset.folding import FoldedDataset, assign_folds
from prefect_hetero.dataset.folds import Folds
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.inference.cross_validation import checks
from prefect_hetero.inference.cross_validation.jobs import FoldJobs, FoldSettings
from prefect_hetero.inference.evaluation import Metric, by_kind, choose_metrics
from prefect_hetero.inference.measuring import Measures, check_class_numbers
from prefect_hetero.inference.user_metrics import check_size
from prefect_hetero.models.model import internals_of
from prefect_hetero.placement.builtin import Builtin
from prefect_hetero.placement.context import PlacementContext, require_context
from prefect_hetero.placement.pinning import hand_over, pin, unpin
from prefect_hetero.training.side_by_side import on_gpu_pool, run_side_by_side
from prefect_hetero.training.xgboost.attempt import workload_of
from prefect_hetero.training.xgboost.constraints import with_positions
from prefect_hetero.training.xgboost.matrix import matrix_columns, scatter_to_pool
from prefect_hetero.training.xgboost.plan import TrainingPlan, plan_training


@task(tags=["cpu"], cache_policy=NO_CACHE)
@Builtin(computes_once=True)
def cross_validate(
    frame: Any,
    *,
    label: Hashable,
    folds: int = 5,
    group: Hashable | None = None,
    time: Hashable | None = None,
    stratify: bool = False,
    features: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
    params: Mapping[str, Any] | None = None,
    rounds: int = 100,
    metrics: Iterable[Metric] | Mapping[str, Metric] | None = None,
    seed: int = 0,
    weight: Hashable | None = None,
    positive: str | float | None = None,
    missing: float | str | None = None,
    external_memory: bool | None = None,
) -> pd.DataFrame:
    """Return the held-out scores of XGBoost models: a row for each fold, a column for each metric.

    The rows are read and packed once, and the folds are trained side by side on the GPU workers.
    The folds depend on the rows and the seed, and not on their order, partitions or workers.

    Args:
        frame: A Dask dataframe of pandas or cuDF partitions.
        label: The column to predict. Text or categories in it are classes.
        folds: How many models to train.
        group: A column, such as a customer, whose equal values stay in one fold. For a `rank:`
            objective or an NDCG, it names each row's query.
        time: A column of timestamps, dates, numbers or ISO 8601 text. Each fold is scored on one
            period, and trained on all earlier rows. `seed` has no effect.
        stratify: Whether each class of the label keeps its share in every fold. Pass only one of
            `group`, `time` and `stratify`.
        features: The columns to predict from. By default, those that `make_dmatrix` would take,
            except for `group` and `time`.
        exclude: Columns that are not features.
        params: XGBoost's parameters. The objective is inferred from the label if none is given.
        rounds: How many boosting rounds to train.
        metrics: As in `evaluate`.
        seed: Another seed gives other folds. XGBoost's own seed goes in `params`.
        weight: The column of row weights, for the training and for the metrics.
        positive: As in `make_dmatrix`.
        missing: As in `make_dmatrix`.
        external_memory: As in `make_dmatrix`.
    """
    caller = require_context("cross_validate")
    frame = _with_time_column(as_dask_frame(frame, "cross_validate"), time)
    dtypes, rounds = dtypes_of(frame), checks.check_whole("rounds", rounds, 1)
    division = checks.choose_folds(dtypes, label, folds, seed, group, time, stratify)
    params = checks.check_params(params, division)
    division = replace(division, is_ranking=checks.is_ranking(params))
    named = checks.check_metrics(metrics, params, division, weight is not None)
    excluded = find(exclude, dtypes, "excluded")
    if features is None:
        excluded += [name for name in (division.group, division.time) if name is not None]
    query = division.group if division.is_ranking or checks.has_ndcg(named) else None
    columns = matrix_columns(
        frame, label, features, excluded, weight, query, None, positive, missing
    )
    columns = replace(columns, fold_group=division.group, fold_time=division.time, is_folded=True)
    with_positions(params, [str(name) for name in columns.features])
    if "eval_metric" in params:
        warn("The parameter eval_metric has no effect here. Name the scores in `metrics`.")

    with on_gpu_pool(caller).entered() as context:
        if unpin(frame)[1] is None and not InPlace.of(frame).is_cudf:
            frame = hand_over(frame, caller.annotation, context)
        dataset = scatter_to_pool(frame, columns, external_memory, context, "cross_validate")
        plan = _plan(dataset, params, rounds, context)
        settings = _settings(plan, division, named, weight is not None)
        config, folded = plan.config, assign_folds(dataset, division, context)
        del dataset, plan
        workload = workload_of(config, [_check_folds(folded, settings, context)])
        workload = replace(workload, other_rows=folded.dataset.statistics.rows)
        with ProgressReporter(context, "Cross-validating", division.count * rounds) as progress:
            jobs = FoldJobs(settings, progress)
            run_side_by_side(jobs, [folded.dataset], workload, context)
    index = pd.RangeIndex(division.count, name="fold")
    return pd.DataFrame([jobs.scores[number] for number in index], index, dtype="float64")


def _with_time_column(frame: Any, time: object) -> Any:
    """Make a column of the index, if `time` names that."""
    name = meta_of(frame).index.name
    if name is None or time is None or str(time) != str(name) or name in dtypes_of(frame):
        return frame
    frame, producer = unpin(frame)
    return pin(frame.reset_index(), producer) if producer else frame.reset_index()


def _plan(
    dataset: Dataset, params: dict[str, Any], rounds: int, context: PlacementContext
) -> TrainingPlan:
    """Check the parameters against all rows. Queries for an NDCG do not imply a ranking model."""
    if not checks.is_ranking(params):
        dataset = replace(dataset, metadata=replace(dataset.metadata, group=""))
    return plan_training([dataset], {}, params, rounds, context)


def _settings(
    plan: TrainingPlan, folds: Folds, named: dict[str, Metric] | None, is_weighted: bool
) -> FoldSettings:
    metadata, statistics = plan.metadata, plan.datasets[0].statistics
    if folds.stratify:
        checks.check_stratifiable(metadata, statistics)
    model = checks.untrained_model(metadata.parameters, metadata)
    chosen = choose_metrics(model, named)
    names, own = by_kind(chosen, model, is_weighted)
    measures = Measures.of(names, own, model, is_weighted)
    if measures.needs_classes(model) and not metadata.classes:
        ends = np.array([statistics.min_label, statistics.max_label])
        check_class_numbers(ends, metadata.label, model, "Choose other `metrics`.")
    for metric in own:
        log_notice(f"The metric {metric.name!r} is given {metric.arguments()}.")
    rounds = plan.config.rounds
    return FoldSettings(folds, metadata.parameters, rounds, model, chosen, own, measures)


def _check_folds(folded: FoldedDataset, settings: FoldSettings, context: PlacementContext) -> int:
    """Check the folds before any is trained. Return the most rows that one is trained on."""
    folds, model, dataset = settings.folds, settings.model, folded.dataset
    by_class = settings.measures.needs_classes(model) or bool(model.classes)
    by_class &= checks.has_classes(dataset.metadata, dataset.statistics)
    counts = folded.count_rows(by_class, context)
    if by_class:
        classes = model.classes or [0, 1]
        checks.check_classes(counts, folds, classes, settings.measures.names, warn)
    sizes = checks.held_out_sizes(counts, folds)
    for metric in settings.own:
        check_size(metric, max(sizes), internals_of(model).engine.width)
    span = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    log_notice(f"Each of the {folds.count:,} folds is scored on {span} rows.")
    return dataset.statistics.rows - (min(sizes) if folds.time is None else sizes[-1])
