"""CUDA's own memory pools, which neither RMM nor XGBoost gives a way to control.

Both steps only tune memory use, so they are left out where CUDA's bindings lack a call.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

_UNAVAILABLE = (ImportError, AttributeError)


def trim_rmm_pool() -> None:
    """Have RMM's asynchronous allocator give back what is unused. It keeps its peak otherwise."""
    with suppress(*_UNAVAILABLE, MemoryError):
        import rmm
        from cuda.bindings import driver

        sample = rmm.DeviceBuffer(size=1)
        its_pool = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        failed, pool = driver.cuPointerGetAttribute(its_pool, sample.ptr)
        if not failed:
            driver.cuMemPoolTrimTo(pool, 0)


@contextmanager
def default_pool_keeping_memory() -> Iterator[None]:
    """By default the pool that XGBoost can use is emptied at each synchronization."""
    _set_release_threshold(2**64 - 1)
    try:
        yield
    finally:
        _set_release_threshold(0)


def _set_release_threshold(count: int) -> None:
    with suppress(*_UNAVAILABLE):
        from cuda.bindings import driver

        driver.cuInit(0)
        failed, pool = driver.cuDeviceGetDefaultMemPool(driver.cuDeviceGet(0)[1])
        if not failed:
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(count))
            driver.cuMemPoolTrimTo(pool, count)
