"""What a worker keeps only to save time, and gives up when its memory is needed.

Dask can neither measure nor spill such a value, for example a matrix's binned rows. One cache
serves all runs, as a run may need the room that another's values take.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from distributed import Worker

from prefect_hetero.clusters.gpus import current_gpu_now

_CHECK_SECONDS = 0.25
# Above these fractions of a worker's memory limit or of its GPU's memory, nothing is kept. The
# first is where Dask starts to spill.
_HOST_FRACTION, _GPU_FRACTION = 0.6, 0.9
# Work whose needs are unknown leaves the cache this fraction of the free memory.
_SPARED_FRACTION = 0.1
_MAX_VALUES = 32


@dataclass(frozen=True)
class _Entry:
    value: Any
    nbytes: float
    on_gpu: bool
    sources: list[weakref.ref[Any]]


class Cache:
    """Values by key, of which the least recently used go first.

    There is no lock, as garbage collection may drop an entry at any moment, in any thread. Each
    change is a single operation on a dict.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._is_watching = False

    def take(self, key: Hashable) -> Any | None:
        """Remove a value and return it. While it is in use, nobody else gets or counts it."""
        entry = self._entries.pop(key, None)
        return entry.value if entry else None

    def put(
        self, key: Hashable, value: Any, nbytes: float, on_gpu: bool, sources: Iterable[object]
    ) -> None:
        """Keep a value, for no longer than all the objects that it was made from live."""
        references = [weakref.ref(each, lambda _: self.take(key)) for each in sources]
        self._entries[key] = _Entry(value, nbytes, on_gpu, references)
        for oldest in list(self._entries)[:-_MAX_VALUES]:
            self.take(oldest)

    def nbytes(self, on_gpu: bool) -> float:
        return sum(each.nbytes for each in self._entries.copy().values() if each.on_gpu == on_gpu)

    def shrink_to(self, nbytes: float, on_gpu: bool) -> None:
        self._drop_while(lambda: self.nbytes(on_gpu) > nbytes, on_gpu)

    def clear(self) -> None:
        self._entries.clear()

    def make_room(self, nbytes: float, on_gpu: bool, worker: Worker) -> None:
        """Drop values until so much is free."""
        self._drop_while(lambda: _free(worker, on_gpu) < nbytes, on_gpu)

    def give_way(self, worker: Worker) -> None:
        """Make room for work whose needs are unknown."""
        for on_gpu in (False, True):
            if self.nbytes(on_gpu):
                self.shrink_to(_SPARED_FRACTION * _free(worker, on_gpu), on_gpu)

    def watch(self, worker: Worker) -> None:
        """Drop values whenever the worker runs short of memory, until none are left."""
        worker.loop.add_callback(self._start_watching, worker)

    def _start_watching(self, worker: Worker) -> None:
        if not self._is_watching:
            self._check(worker)

    def _check(self, worker: Worker) -> None:
        self._is_watching = bool(self._entries)
        if self._is_watching:
            worker.loop.call_later(_CHECK_SECONDS, self._check, worker)
            self._drop_while(lambda: _free(worker, False, _HOST_FRACTION) < 0, False)
            self._drop_while(lambda: _free(worker, True, _GPU_FRACTION) < 0, True)

    def _drop_while(self, is_short: Callable[[], bool], on_gpu: bool) -> None:
        for key in [key for key, each in self._entries.copy().items() if each.on_gpu == on_gpu]:
            if not is_short():
                return
            self.take(key)


def _free(worker: Worker, on_gpu: bool, fraction: float = 1) -> float:
    """Return how far the memory in use is below a fraction of all that the worker has."""
    if on_gpu:
        gpu = current_gpu_now()
        return gpu.free - (1 - fraction) * gpu.memory if gpu and gpu.memory else math.inf
    limit = worker.memory_manager.memory_limit or math.inf
    return float(fraction * limit - worker.monitor.get_process_memory())


cache = Cache()


def clear_cache() -> None:
    """Empty the cache of the process that this is sent to."""
    cache.clear()
