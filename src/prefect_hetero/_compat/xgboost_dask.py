"""A `DaskDMatrix` over partitions that are already on the workers.

`xgboost.dask` gets each worker's partitions from the private `DaskDMatrix._create_fn_args`, and has
no public way to prepare them first. Ours may be on disk or in host memory, so that method is
overridden here and nowhere else.
"""

from typing import Any

from distributed import Future
from xgboost.dask import DaskDMatrix

from prefect_hetero._compat.verify import require

require(
    "xgboost.dask:DaskDMatrix._create_fn_args",
)


class PreparingDaskDMatrix(DaskDMatrix):
    """Calls `prepare_partitions` whenever `xgboost.dask` is about to use a worker's partitions."""

    def prepare_partitions(self, futures: list[Future[Any]], worker: str) -> list[Future[Any]]:
        return futures

    def _create_fn_args(self, worker_addr: str) -> dict[str, Any]:
        args = super()._create_fn_args(worker_addr)
        # XGBoost expects None, and not an empty list, for a worker that has no partitions.
        return args | {"parts": self.prepare_partitions(args["parts"] or [], worker_addr) or None}
