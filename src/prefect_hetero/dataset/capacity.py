"""Where a worker keeps its share of a training, given the memory that it has. No I/O."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from dask.utils import format_bytes

from prefect_hetero.errors import HeteroError

# On a CPU, and in cuML, the float32 rows and what is made of them are all in memory at once.
TRAINING_FACTOR = 1.5
# Dask starts to spill a worker's data at this share of its limit, and its imports take this much.
_USABLE, _IDLE_BYTES = 0.6, 250e6
# Dask pauses a worker a little above this share.
_UNPAUSED = 0.75
# On a GPU a binned value has 9 bits at the default `max_bin`. An unbinned one is a float32 with
# its column's index, made from a float32 copy.
_BINNED_BYTES, _UNBINNED_BYTES = 1.15, 12
# For each row: labels, row indexes and sorting; and gradients and scores for each output.
_ROW_BYTES, _OUTPUT_BYTES = 50, 16
# For sketches and histograms. Few rows need less.
_MOST_WORKSPACE, _WORKSPACE_FACTOR = 2e9, 5
_LARGEST_PAGE = 2**32
_SIGNS = ("out of memory", "out_of_memory", "bad_alloc", "cudaerrormemoryallocation")


class Tier(IntEnum):
    """Where a training's rows are, from the fastest place to the roomiest.

    Training on a CPU has `HOST` in place of `GPU` and `STREAMED`.
    """

    GPU = 1
    HOST = 2
    STREAMED = 3
    EXTERNAL = 4


@dataclass(frozen=True)
class Memory:
    """What a worker has, in bytes.

    Attributes:
        host_limit: Its memory limit, or 0 if it has none.
        gpu: What XGBoost can allocate once none of the rows are on the GPU. None if it has no GPU.
        rmm_cap: The most that RMM allocates, and so the most that CuPy's arrays can take.
        held: The worker's other data, some of which may count against that cap.
        rows_on_host: Whether the rows have been put on its host already.
    """

    worker: str
    host_limit: float
    gpu: float | None = None
    rmm_cap: float = math.inf
    held: float = 0
    rows_on_host: bool = False

    @property
    def host(self) -> float:
        return max(_USABLE * self.host_limit - _IDLE_BYTES, 1) if self.host_limit else math.inf


@dataclass(frozen=True)
class Load:
    """One worker's share of all the matrices of a training.

    Attributes:
        outputs: The scores for each row, such as one for each class.
        unbinned: How many of the rows XGBoost keeps as they are, and not in bins.
    """

    rows: float
    features: int
    outputs: int = 1
    max_bin: int = 256
    unbinned: float = 0

    @property
    def float32(self) -> float:
        return 4 * self.rows * (self.features + 1)

    @property
    def bins(self) -> float:
        # A value's bits must tell its bin, or that it is missing.
        bits = self.max_bin.bit_length()
        return (self.rows - self.unbinned) * self.features * _BINNED_BYTES * bits / 9

    @property
    def state(self) -> float:
        """Return what a GPU needs besides the bins, even with external memory."""
        workspace = min(_MOST_WORKSPACE, _WORKSPACE_FACTOR * self.float32)
        unbinned = self.unbinned * self.features * _UNBINNED_BYTES
        return self.rows * (_ROW_BYTES + _OUTPUT_BYTES * self.outputs) + unbinned + workspace


@dataclass(frozen=True, order=True)
class Choice:
    """A tier, whether the float32 rows wait on disk, and why."""

    tier: Tier
    on_disk: bool
    reason: str = field(compare=False)


def choose_tier(load: Load, memory: Memory, external: bool | None = None) -> Choice:
    """Return the fastest tier that has room. `external` asks for the last one, or rules it out.

    >>> gpu = Memory("gpu-0", host_limit=500e9, gpu=80e9)
    >>> [choose_tier(Load(rows, 50), gpu).tier.name for rows in (1e8, 6e8, 7e8)]
    ['GPU', 'STREAMED', 'EXTERNAL']

    Raises:
        HeteroError: If no tier has room.
    """
    if memory.gpu is None:
        return _choose_for_cpu(load, memory, external)
    need, free = load.bins + load.state, memory.gpu
    sizes = (
        f"on {memory.worker} the float32 rows take about {_size(load.float32)}, the bins and "
        f"training state take {_size(need)}, and the GPU has {_size(free)} free"
    )
    if need <= free and not external:
        under_cap = max(memory.rmm_cap - memory.held, 0)
        # Half stays free, for the copies that moving rows makes, and for other matrices.
        if load.float32 + need <= free / 2:
            if load.float32 > under_cap / 2:
                sizes += f", but RMM's cap leaves only {_size(under_cap)} for rows"
            elif memory.rows_on_host:
                sizes += ", but the rows are on the host already"
            else:
                return Choice(Tier.GPU, False, sizes)
        return Choice(Tier.STREAMED, load.float32 > memory.host / 2, sizes)
    if external is False or load.state > free:
        raise out_of_memory(load, memory)
    if 0 < memory.host_limit < load.bins / _UNPAUSED:
        raise HeteroError(
            f"Out of memory: for external memory the worker {memory.worker} needs about "
            f"{_size(load.bins / _UNPAUSED)} on its host, but its memory limit is "
            f"{_size(memory.host_limit)}. Add GPU workers, use fewer rows or features, or raise "
            "that limit."
        )
    return Choice(Tier.EXTERNAL, True, "that was asked for" if external else sizes)


def _choose_for_cpu(load: Load, memory: Memory, external: bool | None) -> Choice:
    if external:
        return Choice(Tier.EXTERNAL, True, "that was asked for")
    need = TRAINING_FACTOR * load.float32
    sizes = (
        f"on {memory.worker} training takes about {_size(need)}, and there is {_size(memory.host)}"
    )
    if need <= memory.host:
        return Choice(Tier.HOST, False, sizes)
    if external is False:
        raise out_of_memory(load, memory)
    return Choice(Tier.EXTERNAL, True, sizes)


def choose_for_all(shares: Iterable[tuple[Load, Memory]], external: bool | None) -> Choice:
    """XGBoost needs the same kind of matrix on every worker, so the fullest one decides."""
    by_room = sorted(shares, key=lambda share: share[1].gpu or share[1].host)
    return max(choose_tier(load, memory, external) for load, memory in by_room)


def page_bytes(load: Load, memory: Memory) -> int:
    """Return how far external memory may join batches into pages, of which a GPU holds three.

    XGBoost's own choice goes by the GPU's total memory, free or not.
    """
    return int(min(max((memory.gpu or 0) - load.state, 0) / 8, _LARGEST_PAGE))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS)


def out_of_memory(load: Load, memory: Memory) -> HeteroError:
    if memory.gpu is not None:
        need, there = load.bins + load.state, f"its GPU had {_size(memory.gpu)} free"
        remedy = "free the GPU of other data or of a large RMM pool"
    else:
        need, remedy = TRAINING_FACTOR * load.float32, "raise that limit"
        there = f"its memory limit of {_size(memory.host_limit)} leaves {_size(memory.host)}"
        there = there if memory.host_limit else "its host has no more"
    if memory.gpu is None or load.state <= memory.gpu:
        remedy += ", or, for XGBoost's hist method, give `make_dmatrix` external_memory=True"
    return HeteroError(
        f"Out of memory: the worker {memory.worker} needs about {_size(need)} to train on its "
        f"share of the rows, and {there}. Add GPU workers, use fewer rows or features, {remedy}."
    )


def _size(count: float) -> str:
    return format_bytes(int(count)) if math.isfinite(count) else "an unknown amount"
