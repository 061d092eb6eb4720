"""NDCG as XGBoost defines it, for queries whose rows may lie in any partitions. No I/O."""

import json
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prefect_hetero.dataset.partitions import query_weights
from prefect_hetero.errors import HeteroError
from prefect_hetero.inference.metrics import Ndcg, Warn
from prefect_hetero.models.model import Model, internals_of

_MAX_EXPONENT = 31


@dataclass(frozen=True)
class Queries:
    """Rows sorted by the hash of their query. Those of one query stay in the frame's order."""

    hashes: Any
    scores: Any
    gains: Any
    weights: Any

    @classmethod
    def of(cls, hashes: Any, scores: Any, gains: Any, weights: Any) -> "Queries":
        order = np.argsort(hashes, kind="stable")
        return cls(hashes[order], scores[order], gains[order], weights[order])

    def bucket(self, index: int, count: int) -> "Queries":
        """Return one of `count` equal ranges of hashes. A query lies in only one of them."""
        start, stop = (
            np.searchsorted(self.hashes, np.uint64(2**64 * edge // count)) if edge < count else None
            for edge in (index, index + 1)
        )
        return Queries(*(array[start:stop] for array in vars(self).values()))

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in vars(self).values())


class NdcgSums(NamedTuple):
    """What some whole queries add to an NDCG.

    Attributes:
        score: The weighted sum over the queries that have a relevant row.
        irrelevant: How many queries have none.
        is_skewed: Whether one of those has a weight other than 1.
    """

    score: float = 0
    weight: float = 0
    irrelevant: int = 0
    is_skewed: bool = False


def has_exponential_gain(model: Model) -> bool:
    """Return the model's `ndcg_exp_gain`. A model from elsewhere has it only in its objective."""
    setting = internals_of(model).metadata.parameters.get("ndcg_exp_gain")
    if setting is None and hasattr(model, "booster"):
        objective = json.loads(model.booster.save_config())["learner"]["objective"]
        setting = objective.get("lambdarank_param", {}).get("ndcg_exp_gain")
    return str(setting).lower() not in ("0", "false")


def gains_of(labels: Any, name: Hashable, exponential: bool) -> Any:
    """Return each row's gain. Raise for a label that is no degree of relevance."""
    wrong = (labels < 0) | (exponential & ((labels > _MAX_EXPONENT) | (labels % 1 > 0)))
    if wrong.any():
        need = f"whole labels from 0 to {_MAX_EXPONENT}" if exponential else "labels of 0 or more"
        raise HeteroError(
            f"NDCG needs {need}, but {name!r} holds {labels[wrong][0]:g}. Turn it into degrees of "
            f"relevance{', or train with ndcg_exp_gain=False' * exponential}."
        )
    return np.exp2(labels) - 1 if exponential else labels


def bucket_sums(partitions: Sequence[Queries], tops: Sequence[int]) -> list[NdcgSums]:
    """Measure one bucket at each cut-off, given its rows from each partition in order."""
    columns = zip(*(vars(each).values() for each in partitions), strict=True)
    hashes, scores, gains, weights = map(np.concatenate, columns)
    if not len(hashes):
        return [NdcgSums() for _ in tops]
    # The sort is stable, so rows with equal scores keep their order, as they do in XGBoost.
    ranked, ideal = np.lexsort((-scores, hashes)), np.lexsort((-gains, hashes))
    weights = query_weights({"query": hashes[ranked], "weight": weights[ranked]})
    _, starts, sizes = np.unique(hashes[ranked], return_index=True, return_counts=True)
    places = np.arange(len(hashes)) - np.repeat(starts, sizes)
    results = []
    for top in tops:
        discounts = (places < top) / np.log2(places + 2)
        found, best = (np.add.reduceat(gains[by] * discounts, starts) for by in (ranked, ideal))
        relevant = best > 0
        score = float(weights[relevant] @ (found[relevant] / best[relevant]))
        others = weights[~relevant]
        results.append(NdcgSums(score, weights.sum(), len(others), bool((others != 1).any())))
    return results


def ndcg(name: str, kind: Ndcg, buckets: Sequence[NdcgSums], warn: Warn) -> float:
    """Combine the buckets into the weighted mean over all queries."""
    if kind.if_irrelevant and any(each.is_skewed for each in buckets):
        warn(
            f"As in XGBoost, a query with no relevant row adds 1 to the sum of {name!r} whatever "
            f"its weight, which skews the weighted mean. Drop those queries, or use '{name}-'."
        )
    score = math.fsum(each.score + each.irrelevant * kind.if_irrelevant for each in buckets)
    return min(score / math.fsum(each.weight for each in buckets), 1.0)
