"""The engine for random forests, which are stored in Treelite's format."""

import sys
import threading
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

import numpy as np

from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.engines import Engine, Score
from prefect_hetero.storage.failures import on_this_worker

# cuML rejects missing values, so training replaces them with the smallest float32.
MISSING = np.finfo("float32").min


class ForestEngine(Engine):
    """Scores with nvForest on a GPU, and with Treelite elsewhere."""

    kind = "forest"
    file = "model.tl"

    def __init__(self, forest: Any) -> None:
        classes = int(forest.get_header_accessor().get_field("num_class")[0])
        self.estimator = forest
        self.purpose = "regression" if classes == 1 else "binary" if classes == 2 else "multiclass"
        self.width = classes if classes > 2 else 1
        self.values_are_probabilities = classes > 1
        self.scores = frozenset[Score](["value", "probability"] if classes > 1 else ["value"])
        self._lock = threading.Lock()
        self._gpu_forest: Any = None

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        treelite = import_treelite()
        try:
            return cls(treelite.Model.deserialize_bytes(raw))
        except treelite.TreeliteError as error:
            raise ValueError(str(error)) from None

    def to_bytes(self) -> bytes:
        # Treelite writes the counts of trees and nodes into the model as it serializes it.
        with self._lock:
            return bytes(self.estimator.serialize_bytes())

    def versions(self) -> dict[str, str]:
        return {"treelite": import_treelite().__version__}

    def score(self, rows: Any, what: Score, base_margin: Any = None) -> Any:
        if is_on_gpu(rows) and find_spec("nvforest"):
            with self._lock:
                if self._gpu_forest is None:
                    load = import_module("nvforest").load_from_treelite_model
                    self._gpu_forest = load(self.estimator, device="gpu")
            scores = getattr(self._gpu_forest, "predict_proba", self._gpu_forest.predict)(rows)
        else:
            scores = import_treelite().gtil.predict(
                self.estimator, moved(rows, False), nthread=_thread_count()
            )
        # A binary classifier gives only the probability of its second class.
        scores = scores.reshape(len(rows), -1)[:, -self.width :].astype("float32", copy=False)
        return moved(scores, is_on_gpu(rows))


def import_treelite() -> Any:
    if not find_spec("treelite"):
        raise HeteroError(
            f"A forest needs Treelite, which is not installed{on_this_worker()}. Run "
            "`pip install 'prefect-hetero[sklearn]'` there."
        )
    return import_module("treelite")


def missing_goes_left(forest: Any) -> Any:
    """Route NaN the way `MISSING` went in training, so that scoring needs no preprocessing."""
    for number in range(forest.num_tree):
        tree = forest.get_tree_accessor(number)
        tree.set_field("default_left", np.ones_like(tree.get_field("default_left")))
    return forest


def _thread_count() -> int:
    """Return 1 on a Dask worker, which scores one partition per thread, and -1 (all) elsewhere."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            distributed.get_worker()
            return 1
    return -1
