"""Hashes of packed rows, which say whether two partitions hold the same ones. No I/O."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_hetero.data.devices import arrays_for, is_on_gpu, moved
from prefect_hetero.data.hashing import mix
from prefect_hetero.dataset.partitions import FLOAT_ARRAYS, Partition

# Each chunk is copied at twice its size. On the host, it should fit the CPU cache.
_HOST_CHUNK_VALUES, _GPU_CHUNK_VALUES = 2**16, 2**22


def row_hashes(partition: Partition) -> NDArray[np.uint64]:
    """Return a hash of each row's values, on the host. Stored checkpoints depend on these."""
    on_gpu, rows = is_on_gpu(partition["data"]), len(partition["data"])
    xp, hashes = arrays_for(on_gpu), np.empty(rows, "uint64")
    arrays = [partition[name] for name in (*FLOAT_ARRAYS, "query") if name in partition]
    if "fold_key" in partition:
        arrays.append(partition["fold_key"].view("uint64"))
    values = _GPU_CHUNK_VALUES if on_gpu else _HOST_CHUNK_VALUES
    step = max(values // partition["data"].shape[1], 1)
    width = sum(math.prod(array.shape[1:]) * array.itemsize // 4 for array in arrays)
    factors = mix(xp.arange(1, width + 1, dtype="uint64")) | np.uint64(1)
    # On a Dask worker, each new array of this size would cost a page fault for each of its pages.
    buffer = xp.empty((min(step, rows), width), "uint64")
    for start in range(0, rows, step):
        bits, column = buffer[: rows - start], 0
        for array in arrays:
            words = xp.asarray(array[start : start + step]).reshape(len(bits), -1).view("uint32")
            bits[:, column : column + words.shape[1]] = words
            column += words.shape[1]
        sums = (bits * factors).sum(axis=1) if on_gpu else bits @ factors
        hashes[start : start + step] = moved(sums, False)
    mixed: NDArray[np.uint64] = mix(hashes)
    return mixed


def fingerprint(partition: Partition) -> int:
    """Return a checksum. Its sum over partitions does not depend on row order or partitioning."""
    return int(row_hashes(partition).sum())


def of_rows(partition: Partition, hashes: NDArray[np.uint64]) -> str:
    """Return a checksum of a partition's rows and categories, given its `row_hashes`."""
    return digest(int(hashes.sum()), partition["statistics"].levels)


def digest(*values: Any) -> str:
    """Return a checksum of plain values, which is the same in every process."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
