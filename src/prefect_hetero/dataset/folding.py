"""Gives the rows of a `Dataset` their folds, and copies a fold's training rows, where they lie."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
from distributed import Future

from prefect_hetero.dataset import folds as fold_rows
from prefect_hetero.dataset.dataset import Dataset, Encoding, PartitionRef
from prefect_hetero.dataset.folds import Division, Folds
from prefect_hetero.dataset.partitions import LABEL, Statistics
from prefect_hetero.placement.context import PlacementContext


@dataclass(frozen=True)
class FoldedDataset:
    """A dataset whose partitions have the array `fold`.

    Attributes:
        keys: What the folds were chosen from. A row's fold depends on all other rows, so without
            these a lost partition could only be computed again together with all the others.
    """

    dataset: Dataset
    keys: list[Future[Any]]

    def count_rows(self, by_class: bool, context: PlacementContext) -> Counter[tuple[int, int]]:
        """Count the rows by the fold that holds them out, and by their class."""
        refs = self.dataset.partitions
        counts = [submit_beside(r, context, fold_rows.count_rows_by_fold, by_class) for r in refs]
        return sum(context.client.gather(counts), Counter())


def assign_folds(dataset: Dataset, folds: Folds, context: PlacementContext) -> FoldedDataset:
    """The result shares the dataset's arrays. Dask counts them twice until that is dropped."""
    division, refs = Division.of(folds, dataset.statistics), dataset.partitions
    keys = [submit_beside(ref, context, fold_rows.sorted_keys, division) for ref in refs]
    chosen = context.client.compute(division.choose(list(map(dask.delayed, keys))))
    folded = [
        replace(ref, future=submit_beside(ref, context, fold_rows.with_folds, division, own))
        for ref, own in zip(refs, chosen, strict=True)
    ]
    return FoldedDataset(replace(dataset, partitions=folded), keys)


def survey_training_set(
    dataset: Dataset, folds: Folds, number: int, context: PlacementContext
) -> list[Future[Statistics]]:
    survey = fold_rows.survey_training_rows
    return [submit_beside(ref, context, survey, folds, number) for ref in dataset.partitions]


def training_set(
    dataset: Dataset,
    folds: Folds,
    number: int,
    surveys: Sequence[Statistics],
    context: PlacementContext,
) -> tuple[Dataset, Encoding]:
    """Start to copy a fold's training rows. Only the categories among them have a code."""
    total = replace(dataset.statistics, rows=sum(each.rows for each in surveys))
    total = replace(total, levels=Statistics.combine(surveys).levels)
    names = dataset.metadata.features
    encoding = Encoding(list(range(len(names))), total.levels)
    coded = {names[key]: list(levels) for key, levels in total.levels.items() if key != LABEL}
    refs = [
        replace(
            ref,
            future=submit_beside(ref, context, fold_rows.training_rows, folds, number, encoding),
            rows=survey.rows,
        )
        for ref, survey in zip(dataset.partitions, surveys, strict=True)
        if survey.rows
    ]
    metadata = replace(dataset.metadata, categories=coded, rows=total.rows)
    metadata = metadata if folds.is_ranking else replace(metadata, group="")
    return replace(dataset, partitions=refs, metadata=metadata, statistics=total), encoding


def submit_beside(
    ref: PartitionRef, context: PlacementContext, function: Callable[..., Any], *args: Any
) -> Future[Any]:
    """Run a function of a partition on its worker, or on another one if that is lost."""
    future: Future[Any] = context.client.submit(
        function, ref.future, *args, pure=False, workers=[ref.worker], allow_other_workers=True
    )
    return future
