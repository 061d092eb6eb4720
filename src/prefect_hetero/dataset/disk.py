"""Rows that wait in a worker's own folder, and not in its memory."""

import mmap
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from dask.utils import format_bytes
from distributed import get_worker

from prefect_hetero.errors import HeteroError

_SMALLEST_MAPPED = 2**22


class DiskArray:
    """A float32 table in a file with no name, which is gone once this object or its process is."""

    def __init__(self, array: Any) -> None:
        self.shape: tuple[int, ...] = array.shape
        self._lock, worker = threading.Lock(), get_worker()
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
        return DiskArray, (self.load(),)


def stored(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part whose features are on disk. Its labels and weights are small, and stay."""
    return part | {"data": DiskArray(part["data"])}


def is_stored(part: dict[str, Any]) -> bool:
    return isinstance(part["data"], DiskArray)


def loaded(part: dict[str, Any]) -> dict[str, Any]:
    return part | {"data": part["data"].load()} if is_stored(part) else part


def mapped(part: dict[str, Any]) -> dict[str, Any]:
    """Return a part whose features, if on the host, are a plain array over a file with no name.

    Training reads them only to bin them, and the system can then put their memory to better use.
    """
    rows = part["data"]
    if isinstance(rows, np.ndarray) and rows.nbytes >= _SMALLEST_MAPPED:
        # With no room on the disk they stay in memory, where they are known to fit.
        with suppress(OSError), tempfile.TemporaryFile(dir=get_worker().local_directory) as file:
            file.write(np.ascontiguousarray(rows).data)
            file.flush()
            return part | {"data": np.ndarray(rows.shape, "float32", mmap.mmap(file.fileno(), 0))}
    return part


def put_down(part: dict[str, Any]) -> None:
    """Take a mapped part's pages out of this process. They return when it is read again."""
    if isinstance(memory := getattr(part["data"], "base", None), mmap.mmap):
        memory.madvise(mmap.MADV_DONTNEED)
