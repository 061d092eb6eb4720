"""Suspends the setting of glibc's allocator that Dask gives its workers.

With `MALLOC_TRIM_THRESHOLD_` set, glibc returns each freed buffer of 128 KiB or more to the system.
XGBoost on a CPU allocates such buffers for each tree, and their page faults add 5% to a round.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Left alone, glibc starts at the first of these thresholds, and raises it as far as the second.
_LEAST_MAPPED_BYTES, _MOST_MAPPED_BYTES = 2**17, 2**25


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Let the process keep the buffers that it frees, and return them to the system on exit."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    is_chosen = "MALLOC_MMAP_THRESHOLD_" in os.environ
    if is_chosen or not trim.isdecimal() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MOST_MAPPED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MOST_MAPPED_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)
