"""Chooses where a worker keeps its training rows, given the memory that it has. No I/O."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from dask.utils import format_bytes

from prefect_hetero.errors import HeteroError

# On a CPU, and in cuML, the float32 rows and what is built from them are in memory at once.
TRAINING_FACTOR = 1.5
# Dask starts to spill a worker's data at this fraction of its limit, and imports take this much.
_USABLE, _IDLE_BYTES = 0.6, 250e6
# Dask pauses a worker a little above this fraction.
_BELOW_PAUSE = 0.75
# On a GPU a binned value has 9 bits at the default `max_bin`. An unbinned one is a float32 with
# its column's index, made from a float32 copy.
_BINNED_BYTES, _UNBINNED_BYTES = 1.15, 12
# For each row: labels, row indexes and sorting; and gradients and scores for each output.
_ROW_BYTES, _OUTPUT_BYTES = 50, 16
# For sketches and histograms. Few rows need less.
_MAX_WORKSPACE, _WORKSPACE_FACTOR = 2e9, 5
_MAX_PAGE_BYTES = 2**32
_OUT_OF_MEMORY_TEXTS = ("out of memory", "out_of_memory", "bad_alloc", "cudaerrormemoryallocation")


class Tier(IntEnum):
    """Where training rows are kept, from the fastest place to the largest.

    Training on a CPU has `HOST` in place of `GPU` and `STREAMED`.
    """

    GPU = 1
    HOST = 2
    STREAMED = 3
    EXTERNAL = 4


@dataclass(frozen=True)
class Memory:
    """A worker's memory, in bytes.

    Attributes:
        worker: The worker's name.
        host_limit: Its memory limit, or 0 if it has none.
        gpu: What XGBoost can allocate once none of the rows are on the GPU. None if it has no GPU.
        rmm_cap: The most that RMM allocates, and so the most that CuPy's arrays can take.
        other_data: The worker's other data, some of which may count against that cap.
        rows_on_host: Whether the rows have been put on its host already.
        cached: How much of `gpu` holds binned rows from earlier trainings, which can be dropped.
    """

    worker: str
    host_limit: float
    gpu: float | None = None
    rmm_cap: float = math.inf
    other_data: float = 0
    rows_on_host: bool = False
    cached: float = 0

    @property
    def host(self) -> float:
        return max(_USABLE * self.host_limit - _IDLE_BYTES, 1) if self.host_limit else math.inf


@dataclass(frozen=True)
class Workload:
    """The size of one worker's rows, over all the matrices of a training.

    Attributes:
        outputs: The scores for each row, such as one for each class.
        unbinned: How many of the rows XGBoost keeps as they are, and not in bins.
        other_rows: Rows that it holds beside these, such as those that a fold is copied from.
    """

    rows: float
    features: int
    outputs: int = 1
    max_bin: int = 256
    unbinned: float = 0
    other_rows: float = 0

    def share(self, workers: int) -> "Workload":
        rows, unbinned, others = (n / workers for n in (self.rows, self.unbinned, self.other_rows))
        return replace(self, rows=rows, unbinned=unbinned, other_rows=others)

    def binned_matrix(self, on_gpu: bool) -> float:
        """Return the size of a quantile matrix. On a CPU it has the bins by row and by column."""
        return self.bins * (1 if on_gpu else 2) + 4 * self.rows

    @property
    def float32(self) -> float:
        return 4 * (self.rows + self.other_rows) * (self.features + 1)

    @property
    def on_cpu(self) -> float:
        """Return all that a training on a CPU needs."""
        return 4 * (TRAINING_FACTOR * self.rows + self.other_rows) * (self.features + 1)

    @property
    def bins(self) -> float:
        # A value's bits must encode its bin, or that it is missing.
        bits = self.max_bin.bit_length()
        return (self.rows - self.unbinned) * self.features * _BINNED_BYTES * bits / 9

    @property
    def state(self) -> float:
        """Return what a GPU needs besides the bins, even with external memory."""
        workspace = min(_MAX_WORKSPACE, _WORKSPACE_FACTOR * self.float32)
        unbinned = self.unbinned * self.features * _UNBINNED_BYTES
        return self.rows * (_ROW_BYTES + _OUTPUT_BYTES * self.outputs) + unbinned + workspace


@dataclass(frozen=True, order=True)
class TierChoice:
    """A tier, whether the float32 rows are kept on disk, and why."""

    tier: Tier
    on_disk: bool
    reason: str = field(compare=False)


def choose_tier(workload: Workload, memory: Memory, external: bool | None = None) -> TierChoice:
    """Return the fastest tier that has room. `external` asks for the last one, or rules it out.

    >>> gpu = Memory("gpu-0", host_limit=500e9, gpu=80e9)
    >>> [choose_tier(Workload(rows, 50), gpu).tier.name for rows in (1e8, 6e8, 7e8)]
    ['GPU', 'STREAMED', 'EXTERNAL']

    Raises:
        HeteroError: If no tier has room.
    """
    if memory.gpu is None:
        return _choose_for_cpu(workload, memory, external)
    need, free = workload.bins + workload.state, memory.gpu
    sizes = (
        f"on {memory.worker} the float32 rows take about {_size(workload.float32)}, the bins and "
        f"training state take {_size(need)}, and the GPU has {_size(free)} free"
    )
    if memory.cached:
        sizes += f", counting {_size(memory.cached)} of binned rows from earlier trainings"
    if need <= free and not external:
        under_cap = max(memory.rmm_cap - memory.other_data, 0)
        # Half stays free, for the copies that moving rows makes, and for other matrices.
        if workload.float32 + need <= free / 2:
            if workload.float32 > under_cap / 2:
                sizes += f", but RMM's cap leaves only {_size(under_cap)} for rows"
            elif memory.rows_on_host:
                sizes += ", but the rows are on the host already"
            else:
                return TierChoice(Tier.GPU, False, sizes)
        return TierChoice(Tier.STREAMED, workload.float32 > memory.host / 2, sizes)
    if external is False or workload.state > free:
        raise out_of_memory(workload, memory)
    if 0 < memory.host_limit < workload.bins / _BELOW_PAUSE:
        raise HeteroError(
            f"Out of memory: for external memory the worker {memory.worker} needs about "
            f"{_size(workload.bins / _BELOW_PAUSE)} on its host, but its memory limit is "
            f"{_size(memory.host_limit)}. Add GPU workers, use fewer rows or features, or raise "
            "that limit."
        )
    return TierChoice(Tier.EXTERNAL, True, "that was asked for" if external else sizes)


def _choose_for_cpu(workload: Workload, memory: Memory, external: bool | None) -> TierChoice:
    if external:
        return TierChoice(Tier.EXTERNAL, True, "that was asked for")
    need = workload.on_cpu
    sizes = (
        f"on {memory.worker} training takes about {_size(need)}, and there is {_size(memory.host)}"
    )
    if need <= memory.host:
        return TierChoice(Tier.HOST, False, sizes)
    if external is False:
        raise out_of_memory(workload, memory)
    return TierChoice(Tier.EXTERNAL, True, sizes)


def choose_for_all(workers: Iterable[tuple[Workload, Memory]], external: bool | None) -> TierChoice:
    """Return the slowest tier that any worker needs, as all must use the same kind of matrix."""
    by_room = sorted(workers, key=lambda pair: pair[1].gpu or pair[1].host)
    return max(choose_tier(workload, memory, external) for workload, memory in by_room)


def group_size(workload: Workload, workers: Sequence[Memory], least: int, external: bool) -> int:
    """Return how many workers are to share each of many trainings, so that it fits in memory.

    >>> gpus = [Memory("gpu", host_limit=500e9, gpu=80e9)] * 4
    >>> [group_size(Workload(rows, 50), gpus, 1, False) for rows in (1e8, 1e9, 1.5e9, 9e9)]
    [1, 2, 4, 4]
    """
    for size in range(least, len(workers)):
        try:
            choose_for_all([(workload.share(size), each) for each in workers], external)
        except HeteroError:
            continue
        # Workers that are too few for another group had better help the others.
        return size if size == least else len(workers) // (len(workers) // size)
    return len(workers)


def spare_bytes(workload: Workload, memory: Memory, tier: Tier, on_gpu: bool) -> float:
    """Return the room that a training leaves for the binned rows of other matrices."""
    if tier is Tier.EXTERNAL:
        return 0
    if not on_gpu or memory.gpu is None:
        return memory.host - workload.on_cpu
    # As much again as the training is thought to need stays free, as that is only an estimate.
    return memory.gpu - 2 * (workload.bins + workload.state) - workload.float32 * (tier is Tier.GPU)


def page_bytes(workload: Workload, memory: Memory) -> int:
    """Return the page size up to which external memory joins batches. A GPU holds three pages.

    XGBoost's own choice goes by the GPU's total memory, free or not.
    """
    return int(min(max((memory.gpu or 0) - workload.state, 0) / 8, _MAX_PAGE_BYTES))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        text in str(error).lower() for text in _OUT_OF_MEMORY_TEXTS
    )


def out_of_memory(workload: Workload, memory: Memory) -> HeteroError:
    if memory.gpu is not None:
        need, available = workload.bins + workload.state, f"its GPU had {_size(memory.gpu)} free"
        remedy = "free the GPU of other data or of a large RMM pool"
    else:
        need, remedy = workload.on_cpu, "raise that limit"
        available = f"its memory limit of {_size(memory.host_limit)} leaves {_size(memory.host)}"
        available = available if memory.host_limit else "its host has no more"
    if memory.gpu is None or workload.state <= memory.gpu:
        remedy += ", or, for XGBoost's hist method, give `make_dmatrix` external_memory=True"
    return _out_of_memory_error(
        memory, need, "to train on its share of the rows", available, remedy
    )


def check_in_memory_fit(nbytes: float, memory: Memory, gpu_total: float | None, name: str) -> None:
    """Raise unless a trainer `name` that has no tiers, and allocates through RMM, has room.

    Args:
        nbytes: The size of the float32 rows that the worker will hold.
        gpu_total: The GPU's total memory, which includes RMM's pool. None if there is no GPU.
    """
    if gpu_total is None:
        room, limit = memory.host, "its memory limit"
    else:
        room = min(gpu_total or math.inf, memory.rmm_cap)
        limit = "RMM's maximum_pool_size" if room == memory.rmm_cap else "its GPU"
    if (need := TRAINING_FACTOR * nbytes) > room:
        available = f"{limit} leaves {_size(room)}"
        raise _out_of_memory_error(memory, need, f"for {name}", available, "or give it more memory")


def _out_of_memory_error(
    memory: Memory, need: float, purpose: str, available: str, remedy: str
) -> HeteroError:
    return HeteroError(
        f"Out of memory: the worker {memory.worker} needs about {_size(need)} {purpose}, and "
        f"{available}. Add GPU workers, use fewer rows or features, {remedy}."
    )


def _size(count: float) -> str:
    return format_bytes(int(count)) if math.isfinite(count) else "an unknown amount"
