"""Scores a dataframe, partition by partition."""

import functools
import json
from collections.abc import Hashable, Iterable
from typing import Any

import dask.dataframe as dd
import xgboost
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.clusters.cards import card
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.columns import check_numeric, dtypes_of, find
from prefect_hetero.models.devices import arrays_for, is_on_card
from prefect_hetero.models.frames import as_dask_frame
from prefect_hetero.models.model import Model, load_booster
from prefect_hetero.models.packing import pack_features
from prefect_hetero.placement.pinning import pin, unpin
from prefect_hetero.placement.pools import GPU_MARKER
from prefect_hetero.placement.scope import current_scope
from prefect_hetero.placement.shared import Shared

_COLUMN = "prediction"


@task(cache_policy=NO_CACHE, persist_result=False)
def predict(model: Model, frame: Any, *, keep: Iterable[Hashable] = ()) -> dd.DataFrame:
    """Return a lazy dataframe of the `keep` columns and `prediction`, row for row with `frame`.

    Features are found by name, and a model that stopped early predicts with its best round. The
    prediction is a probability for a binary model, and the likeliest class for a multiclass one.
    It is computed on the CPU workers, unless the task is tagged `gpu` or the frame is cuDF.
    """
    if not isinstance(model, Model):
        raise HeteroError(
            f"predict needs a Model, but was given a {type(model).__name__}. "
            "`Model.load(folder)` reads a saved one."
        )
    frame = as_dask_frame(frame, "predict")
    dtypes = dtypes_of(frame)
    features = find(model.features, dtypes, "feature")
    kept = list(dict.fromkeys(find(keep, dtypes, "`keep`")))
    if _COLUMN in kept:
        raise HeteroError(f"A kept column is named {_COLUMN!r}, as the result is. Rename it first.")
    check_numeric(dtypes, features, "feature", "Prepare it as it was for training.")

    scope = current_scope()
    use_card = bool(scope and GPU_MARKER in scope.label.pool)
    maker = None
    if is_on_card(frame._meta):
        (frame, maker), use_card = unpin(frame), True
    scorer = _Scorer(model)
    meta = frame._meta[kept].copy()
    meta[_COLUMN] = arrays_for(is_on_card(meta)).empty(0, scorer.dtype)
    scored: dd.DataFrame = frame[list(dict.fromkeys([*features, *kept]))].map_partitions(
        functools.partial(
            _score, scorer=Shared(scorer), features=features, kept=kept, use_card=use_card
        ),
        meta=meta,
        enforce_metadata=False,
        token="predict",
    )
    return pin(scored, maker) if maker else scored


class _Scorer:
    """Each worker gets one copy, and loads the booster from it once for each device."""

    def __init__(self, model: Model) -> None:
        booster = model.booster
        learner = json.loads(booster.save_config())["learner"]
        self._linear = learner["gradient_booster"]["name"] == "gblinear"
        self._classes = learner["objective"]["name"].startswith("multi:")
        self.dtype = "int32" if self._classes else "float32"
        best = booster.attr("best_iteration")
        self._range = (0, 0 if best is None or self._linear else int(best) + 1)
        self._raw = bytes(booster.save_raw("ubj"))
        self._boosters: dict[str, xgboost.Booster] = {}

    def score(self, rows: Any) -> Any:
        device = "cuda" if is_on_card(rows) else "cpu"
        if device not in self._boosters:
            loaded = load_booster(self._raw)
            loaded.set_param({"device": device})
            self._boosters[device] = loaded
        booster = self._boosters[device]
        if self._linear:
            scores = booster.predict(xgboost.DMatrix(rows), validate_features=False)
        else:
            scores = booster.inplace_predict(
                rows, iteration_range=self._range, validate_features=False
            )
        if scores.ndim > 1 and not self._classes:
            raise HeteroError(
                f"This model gives {scores.shape[1]} values for each row, but `predict` returns "
                "one. Call `model.booster.inplace_predict` in `map_partitions`."
            )
        return (scores.argmax(axis=1) if scores.ndim > 1 else scores).astype(self.dtype)


def _score(
    partition: Any,
    scorer: Shared[_Scorer],
    features: list[Hashable],
    kept: list[Hashable],
    use_card: bool,
) -> Any:
    rows = pack_features(partition, features, set())
    rows = arrays_for(use_card and card() is not None).asarray(rows)
    scores = scorer.get().score(rows) if len(rows) else rows[:, 0].astype(scorer.get().dtype)
    result = partition[kept].copy()
    result[_COLUMN] = scores.get() if is_on_card(scores) and not is_on_card(partition) else scores
    return result
