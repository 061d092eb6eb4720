"""Whether a matrix will fit on the workers that train on it. No I/O."""

from collections.abc import Mapping

from dask.utils import format_bytes

from prefect_hetero.clusters.cards import Card
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.pools import WorkerInfo

# The float32 rows, their quantised copy and the gradients are all in memory at once.
TRAINING_FACTOR = 1.5
# Dask starts to spill a worker's data at this share of its limit, and its imports take this much.
_USABLE, _IDLE_BYTES = 0.6, 250e6
_SIGNS = ("out of memory", "out_of_memory", "bad_alloc", "cudaerrormemoryallocation")


def room(worker: WorkerInfo, card: Card | None) -> float:
    """Return the bytes that a worker can train in, or 0 if it has no known limit."""
    if card or not worker.memory_limit:
        return card.memory if card else 0
    return max(_USABLE * worker.memory_limit - _IDLE_BYTES, 1)


def fits(share: float, worker: WorkerInfo, card: Card | None) -> bool:
    """Say whether a worker can train on a share, in bytes of float32, that lies in its memory."""
    return not 0 < room(worker, card) < share * TRAINING_FACTOR


def check_room(
    shares: Mapping[str, float], crew: Mapping[str, tuple[WorkerInfo, Card | None]]
) -> None:
    """Raise if some worker's share, in bytes of float32, cannot be trained on there."""
    for address, share in shares.items():
        if not fits(share, *crew[address]):
            raise out_of_memory(share, *crew[address])


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def out_of_memory(share: float, worker: WorkerInfo, card: Card | None) -> HeteroError:
    there = (
        f"its memory limit of {format_bytes(worker.memory_limit)} leaves "
        f"{format_bytes(int(room(worker, None)))}"
        if worker.memory_limit
        else "its host has no more"
    )
    remedy = "raise that limit"
    if card:
        there = f"its card has {format_bytes(card.memory)} ({format_bytes(card.free)} free)"
        remedy = "shrink the RMM pool"
    return HeteroError(
        f"Out of memory: the worker {worker.name} needs about "
        f"{format_bytes(int(share * TRAINING_FACTOR))} to train on its share of the rows, but "
        f"{there}. Add GPU workers, use fewer rows or features, {remedy}, or, for XGBoost, give "
        "`make_dmatrix` external_memory=True."
    )
