"""One worker's part in a training."""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import xgboost
from distributed import get_worker, secede
from xgboost import collective

from prefect_hetero.models import parts
from prefect_hetero.models.checkpoints import Checkpoint
from prefect_hetero.models.course import Course
from prefect_hetero.models.devices import arrays_for
from prefect_hetero.models.hooks import Hooks
from prefect_hetero.models.parts import Part
from prefect_hetero.models.watcher import Watcher


def train_rank(
    course: Course, rank: int, tracker: dict[str, Any] | None, shares: list[list[Part]]
) -> bytes | None:
    """Train on this worker's share of each matrix. The first rank returns the last checkpoint."""
    # This thread may wait for its peers for long, and must not keep other work from the worker.
    secede()
    params = {
        "nthread": course.params.get("n_jobs") or get_worker().state.nthreads,
        **course.params,
    }
    hooks: Hooks = pickle.loads(course.hooks)
    start = Checkpoint.from_bytes(course.start) if course.start else None
    is_binned = params.get("booster") != "gblinear" and params.get("tree_method") not in (
        "approx",
        "exact",
    )
    # Inherited trees split between this matrix's bins, so binned rows would blur their scores.
    bins_validation = is_binned and not (start and start.inherited)
    together: AbstractContextManager[Any] = nullcontext()
    if tracker:
        together = collective.CommunicatorContext(**tracker, dmlc_task_id=f"{rank:06d}")
    with together, xgboost.config_context(nthread=params["nthread"]):
        matrices = [train := _matrix(shares[0], course, params, is_binned)]
        for share in shares[1:]:
            # A worker with no rows of a validation set must still help to compute its metric.
            share = share or [_no_rows(shares[0][0], params["device"] == "cuda")]
            matrices.append(_matrix(share, course, params, bins_validation, train))
        sets = {name: matrices[index] for name, index in course.sets.items()}
        watcher = Watcher(course, hooks, sets, start)
        booster = xgboost.train(
            params,
            train,
            course.rounds - (start.rounds if start else 0),
            # XGBoost cannot take every name, such as one with a hyphen.
            evals=[(matrix, f"set{index}") for index, matrix in enumerate(sets.values())],
            obj=hooks.objective,
            xgb_model=start.booster if start else None,
            callbacks=[watcher],
            verbose_eval=False,
        )
    return None if rank else watcher.checkpoint(booster).to_bytes()


class _Batches(xgboost.DataIter):
    def __init__(self, batches: list[dict[str, Any]]) -> None:
        self._batches, self._next = batches, 0
        super().__init__()

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next == len(self._batches):
            return False
        input_data(**self._batches[self._next])
        self._next += 1
        return True


def _matrix(
    share: list[Part], course: Course, params: dict[str, Any], binned: bool, ref: Any = None
) -> xgboost.DMatrix:
    if len(share) > 1 and (not binned or "query" in share[0]):
        share = [parts.join(share, params["device"] == "cuda")]
    named = {"feature_names": course.feature_names, "feature_types": course.feature_types}
    batches = [parts.for_xgboost(part) | named for part in share]
    options = {"nthread": params["nthread"], "enable_categorical": True}
    if not binned:
        return xgboost.DMatrix(**batches[0], **options)
    bins = int(params.get("max_bin", 256))
    return xgboost.QuantileDMatrix(_Batches(batches), ref=ref, max_bin=bins, **options)


def _no_rows(like: Part, on_card: bool) -> Part:
    xp, features = arrays_for(on_card), like["data"].shape[1]
    return {"data": xp.empty((0, features), "float32"), "label": xp.empty(0, "float32")}
