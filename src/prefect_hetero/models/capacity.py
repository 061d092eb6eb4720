"""Whether a matrix will fit on the workers that train on it. No I/O."""

from collections.abc import Mapping

from dask.utils import format_bytes

from prefect_hetero.clusters.cards import Card
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.pools import WorkerInfo

# The float32 rows, their quantised copy and the gradients are all in memory at once.
TRAINING_FACTOR = 1.5
_SIGNS = ("out of memory", "out_of_memory", "bad_alloc", "cudaerrormemoryallocation")


def room(worker: WorkerInfo, card: Card | None) -> int:
    """Return the bytes that a worker can train in, or 0 if it has no known limit."""
    return card.memory if card else worker.memory_limit


def check_room(
    shares: Mapping[str, float], crew: Mapping[str, tuple[WorkerInfo, Card | None]]
) -> None:
    """Raise if some worker's share, in bytes of float32, cannot be trained on there."""
    for address, share in shares.items():
        if 0 < room(*crew[address]) < share * TRAINING_FACTOR:
            raise out_of_memory(share, *crew[address])


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def out_of_memory(share: float, worker: WorkerInfo, card: Card | None) -> HeteroError:
    there = f"its memory limit is {format_bytes(worker.memory_limit)}"
    remedy = "raise that limit"
    if card:
        there = f"its card has {format_bytes(card.memory)} ({format_bytes(card.free)} free)"
        remedy = "shrink the RMM pool"
    return HeteroError(
        f"Out of memory: the worker {worker.name} needs about "
        f"{format_bytes(int(share * TRAINING_FACTOR))} to train on its share of the rows, but "
        f"{there}. Add GPU workers, use fewer rows or features, or {remedy}."
    )
