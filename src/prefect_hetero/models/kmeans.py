"""The engine for k-means models, which are stored as their cluster centres."""

import json
from typing import Any, Self

import numpy as np

from prefect_hetero.data.devices import arrays_for, is_on_gpu
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.engines import Engine, Score

_CHUNK_VALUES = 2**22


class KMeansEngine(Engine):
    """Assigns each row the index of its nearest centre. It needs neither cuML nor scikit-learn."""

    kind = "kmeans"
    file = "centres.json"
    purpose = "clustering"
    width = 1
    dtype = "int32"
    scores = frozenset[Score]({"value"})

    def __init__(self, centres: Any) -> None:
        self.estimator = np.asarray(centres, "float64")

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        return cls(json.loads(raw))

    def to_bytes(self) -> bytes:
        return json.dumps(self.estimator.tolist()).encode()

    def score(self, rows: Any, what: Score, base_margin: Any = None) -> Any:
        xp = arrays_for(is_on_gpu(rows))
        if missing := int(xp.isnan(rows).any(axis=1).sum()):
            raise HeteroError(
                f"A row needs a value for each feature to have a cluster, but {missing} of the "
                f"{len(rows)} rows of one partition lack one. Drop or fill those rows first."
            )
        origin = xp.asarray(self.estimator.mean(axis=0))
        centres = xp.asarray(self.estimator) - origin
        half_norms, step = (centres**2).sum(axis=1) / 2, max(_CHUNK_VALUES // max(centres.shape), 1)
        nearest = xp.empty((len(rows), 1), self.dtype)
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step] - origin
            nearest[start : start + step, 0] = (half_norms - chunk @ centres.T).argmin(axis=1)
        return nearest
