"""Keeps the features of a partition in a worker's local directory instead of its memory."""

import mmap
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from dask.utils import format_bytes
from distributed import Worker, get_worker

from prefect_hetero._compat.dask_cluster import running_workers
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.errors import HeteroError

_MIN_MAPPED_BYTES = 2**22


class DiskArray:
    """A float32 table in an unnamed file, which is deleted when this object or its process ends."""

    def __init__(self, array: Any, worker: Worker) -> None:
        self.shape: tuple[int, ...] = array.shape
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile(dir=worker.local_directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            self._file.write(np.ascontiguousarray(array, "float32").reshape(-1).data)
            self._file.flush()
        except OSError as error:
            free = format_bytes(shutil.disk_usage(worker.local_directory).free)
            raise HeteroError(
                f"The worker {worker.name} needs another {format_bytes(array.nbytes)} in "
                f"{worker.local_directory} for a matrix, but has {free} there ({error.strerror}). "
                "Start it with a --local-directory on a larger disk, or add GPU workers."
            ) from None

    def load(self) -> Any:
        return self[0 : len(self)]

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(len(self))
        array = np.empty((stop - start, self.shape[1]), "float32")
        with self._lock:
            self._file.seek(4 * start * self.shape[1])
            self._file.readinto(array.reshape(-1).data)
        return array

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.load(),)


def _received(array: Any) -> DiskArray:
    """Store a table that comes from another worker. Dask unpickles it outside any task."""
    return DiskArray(array, running_workers()[0])


def store(partition: Partition) -> Partition:
    """Move the features to disk. Labels and weights are small, and stay in memory."""
    return partition | {"data": DiskArray(partition["data"], get_worker())}


def is_stored(partition: Partition) -> bool:
    return isinstance(partition["data"], DiskArray)


def load(partition: Partition) -> Partition:
    return partition | {"data": partition["data"].load()} if is_stored(partition) else partition


def memory_map(partition: Partition) -> Partition:
    """Replace large features in host memory with a plain array that maps an unnamed file.

    Training reads them only to bin them, and the operating system can then reclaim their pages.
    """
    rows = partition["data"]
    if isinstance(rows, np.ndarray) and rows.nbytes >= _MIN_MAPPED_BYTES:
        # With no room on the disk they stay in memory, where they are known to fit.
        with suppress(OSError), tempfile.TemporaryFile(dir=get_worker().local_directory) as file:
            file.write(np.ascontiguousarray(rows).data)
            file.flush()
            return partition | {
                "data": np.ndarray(rows.shape, "float32", mmap.mmap(file.fileno(), 0))
            }
    return partition


def release_pages(partition: Partition) -> None:
    """Drop a memory-mapped partition's pages from this process, until it is read again."""
    if isinstance(memory := getattr(partition["data"], "base", None), mmap.mmap):
        memory.madvise(mmap.MADV_DONTNEED)
