"""What happens when a GPU worker has no card."""

from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext


def fall_back_to_cpu(context: PlacementContext, worker: str) -> None:
    """Deal with a GPU worker that has no card, as the cluster's settings ask."""
    if context.require_gpu:
        raise HeteroError(
            f"The cluster has require_gpu=True, but the GPU worker {worker} has no card. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES there, or turn require_gpu off."
        )
    warn(f"The GPU worker {worker} has no card, so its CPU stands in for one.", once=True)
