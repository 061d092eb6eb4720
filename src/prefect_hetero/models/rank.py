"""One worker's part in a training."""

import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import xgboost
from distributed import get_worker, secede
from xgboost import collective

from prefect_hetero.models import disk, parts
from prefect_hetero.models.checkpoints import Checkpoint
from prefect_hetero.models.course import Course
from prefect_hetero.models.devices import arrays_for, moved
from prefect_hetero.models.hooks import Hooks
from prefect_hetero.models.parts import Part
from prefect_hetero.models.watcher import Watcher

# XGBoost holds two batches at once. But for each that it has seen, it keeps some memory too.
_BATCH_BYTES = 2**26


def is_binned(params: dict[str, Any]) -> bool:
    """Say whether these parameters can train on a quantile matrix."""
    methods = ("approx", "exact")
    return params.get("booster") != "gblinear" and params.get("tree_method") not in methods


def train_rank(
    course: Course,
    rank: int,
    tracker: dict[str, Any] | None,
    shares: list[list[Part]],
    external: bool,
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
    binned = is_binned(params)
    # Inherited trees split between this matrix's bins, so binned rows would blur their scores.
    bins_validation = binned and not (start and start.inherited)
    with ExitStack() as stack:
        pages = None
        if external:
            folder = tempfile.TemporaryDirectory(dir=get_worker().local_directory)
            pages = os.path.join(stack.enter_context(folder), "page")
        if tracker:
            stack.enter_context(
                collective.CommunicatorContext(**tracker, dmlc_task_id=f"{rank:06d}")
            )
        stack.enter_context(xgboost.config_context(nthread=params["nthread"]))
        matrices = [train := _matrix(shares[0], course, params, binned, pages)]
        for share in shares[1:]:
            # A worker with no rows of a validation set must still help to compute its metric.
            share = share or [_no_rows(shares[0][0], params["device"] == "cuda")]
            matrices.append(_matrix(share, course, params, bins_validation, pages, train))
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
        # XGBoost warns if its pages are gone before its matrices are.
        del train, matrices
        sets.clear()
    return None if rank else watcher.checkpoint(booster).to_bytes()


class _Batches(xgboost.DataIter):
    """Feeds XGBoost one part at a time. With `pages`, it keeps the binned rows off the card."""

    def __init__(
        self, share: list[Part], named: dict[str, Any], on_card: bool, pages: str | None
    ) -> None:
        self._named, self._on_card, self._next = named, on_card, 0
        self._batches: list[tuple[Part, slice | None]] = []
        for part in share:
            if disk.is_stored(part):
                rows, features = part["data"].shape
                step = rows if on_card else max(_BATCH_BYTES // (4 * features), 1)
                self._batches += [(part, slice(at, at + step)) for at in range(0, rows, step)]
            else:
                self._batches.append((part, None))
        super().__init__(cache_prefix=pages, on_host=on_card)

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next:
            disk.put_down(self._batches[self._next - 1][0])
        if self._next == len(self._batches):
            return False
        part, rows = self._batches[self._next]
        arrays = {k: a[rows] if rows else a for k, a in parts.for_xgboost(part).items()}
        input_data(**{name: moved(a, self._on_card) for name, a in arrays.items()}, **self._named)
        self._next += 1
        return True


def _matrix(
    share: list[Part],
    course: Course,
    params: dict[str, Any],
    binned: bool,
    pages: str | None,
    ref: Any = None,
) -> xgboost.DMatrix:
    on_card = params["device"] == "cuda"
    if not binned or (len(share) > 1 and "query" in share[0]):
        share = [parts.join([disk.loaded(part) for part in share], on_card)]
    named = {"feature_names": course.feature_names, "feature_types": course.feature_types}
    options = {"nthread": params["nthread"], "enable_categorical": True}
    if not binned:
        return xgboost.DMatrix(**parts.for_xgboost(share[0]), **named, **options)
    kind = xgboost.ExtMemQuantileDMatrix if pages else xgboost.QuantileDMatrix
    batches = _Batches(share, named, on_card, pages)
    return kind(batches, ref=ref, max_bin=int(params.get("max_bin", 256)), **options)


def _no_rows(like: Part, on_card: bool) -> Part:
    xp, features = arrays_for(on_card), like["data"].shape[1]
    return {"data": xp.empty((0, features), "float32"), "label": xp.empty(0, "float32")}
