"""Scores a fold's held-out rows on the workers that hold them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from distributed import get_worker, secede

from prefect_hetero.data.devices import moved
from prefect_hetero.dataset.dataset import Encoding
from prefect_hetero.dataset.folds import held_out_features, held_out_values
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.inference.measuring import Measures, PartialResult, scores_from
from prefect_hetero.models.booster_files import load_booster
from prefect_hetero.models.engines import Score
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.placement.confinement import this_task_is_cancelled
from prefect_hetero.training.worker_group import release_cached_memory
from prefect_hetero.training.xgboost.rank import thread_count


@dataclass(frozen=True)
class FoldModel:
    """What the workers are given to score a fold.

    Attributes:
        booster: The trained model's file.
        params: The training's parameters, with its device.
        encoding: The categories of its training rows.
    """

    number: int
    booster: bytes = field(repr=False)
    params: dict[str, Any]
    metadata: ModelMetadata
    encoding: Encoding
    measures: Measures


def score_fold(fold: FoldModel, on_host: int, partitions: list[Partition]) -> list[PartialResult]:
    """Return each partition's share of the metrics. `on_host` workers share this one's host."""
    secede()
    booster = load_booster(fold.booster)
    booster.set_param({"nthread": thread_count(fold.params, on_host)})
    model, results = Model(booster, None, fold.metadata), []
    for partition in partitions:
        if this_task_is_cancelled():
            break
        results.append(_measure(fold, model, partition))
    if fold.params["device"] == "cuda":
        del model
        release_cached_memory(get_worker())
    return results


def _measure(fold: FoldModel, model: Model, partition: Partition) -> PartialResult:
    engine, on_gpu = internals_of(model).engine, fold.params["device"] == "cuda"
    labels, weights = (held_out_values(partition, fold.number, n) for n in ("label", "weight"))
    if not len(labels):
        return PartialResult()

    def score(what: Score) -> Any:
        batches = held_out_features(partition, fold.number, fold.encoding)
        return np.concatenate([moved(engine.score(moved(b, on_gpu), what), False) for b in batches])

    queries = partition["query"][partition["fold"] == fold.number] if "query" in partition else None
    return fold.measures.partial_result(
        model, fold.metadata.label, labels, weights, scores_from(engine, score), queries
    )
