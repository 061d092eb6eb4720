"""Controls a worker's GPU memory allocators: RMM, and CUDA's own memory pools."""

import logging
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from distributed import Worker, WorkerPlugin

from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.clusters.rmm import (
    LIBRARIES,
    RMMConfig,
    check_fits,
    dask_cuda_options,
    in_bytes,
    starvation_warning,
    with_bytes,
)
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.calls import call_async
from prefect_hetero.placement.pools import GPU
from prefect_hetero.placement.worker import dask_cuda_setup
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Notice

Options = dict[str, Any]

# The arguments of dask-cuda's RMMSetup, by the names that its workers take.
_SETUP_NAMES = {
    "rmm_pool_size": "initial_pool_size",
    "rmm_maximum_pool_size": "maximum_pool_size",
    "rmm_async": "async_alloc",
    "rmm_managed_memory": "managed_memory",
    "rmm_release_threshold": "release_threshold",
    LIBRARIES: "external_lib_list",
}
_applied: weakref.WeakKeyDictionary[Worker, Options] = weakref.WeakKeyDictionary()
# Neither RMM nor XGBoost gives a way to control CUDA's own pools, so we call the driver. That only
# tunes memory use, and is skipped where CUDA's bindings lack a call.
_UNAVAILABLE = (ImportError, AttributeError)


def reason_to_skip(wanted: Options, current: Options, busy: bool, gpu_memory: int) -> str | None:
    """Say why a worker must keep its allocator: "" if it is as wanted, None if we may change it."""
    if current:
        if _normalized(current, gpu_memory) == _normalized(wanted, gpu_memory):
            return ""
        settings = ", ".join(f"{name}={value}" for name, value in current.items())
        return f"it is already set up otherwise ({settings}). Restart it to change that"
    if busy:
        return "it is running work or holding data. A later run will try again"
    return None


class RMMInstaller(WorkerPlugin):
    """Applies an `RMMConfig` to the GPU workers of a cluster that we did not start.

    It stays registered for the whole run, so that it also reaches workers that join late.
    """

    def __init__(self, run: str, rmm: RMMConfig) -> None:
        self.name = f"prefect-hetero-rmm-{run}"
        self._run, self._rmm = run, rmm

    async def setup(self, worker: Worker) -> None:
        if not (worker.state.total_resources.get(GPU) or dask_cuda_setup(worker)):
            return
        try:
            notices = [Notice(logging.WARNING, text) for text in self._apply(worker) if text]
        except Exception as error:
            text = f"The GPU worker {worker.name} could not apply the RMM settings. {error}"
            await self._log(worker, Notice(logging.ERROR, text))
            raise HeteroError(text) from None
        for notice in notices:
            await self._log(worker, notice)

    async def _log(self, worker: Worker, notice: Notice) -> None:
        await call_async(worker.scheduler, RunStore.put_notice, self._run, notice)

    def _apply(self, worker: Worker) -> list[str | None]:
        gpu, wanted = current_gpu(), dask_cuda_options(self._rmm)
        memory = gpu.memory if gpu else 0
        busy = bool(worker.state.all_running_tasks or worker.data)
        reason = reason_to_skip(wanted, _current_options(worker, bool(gpu)), busy, memory)
        if reason is None and gpu is None:
            reason = "it has no GPU"
        if reason is None and self._rmm.torch_allocator and _torch_has_allocated():
            reason = "PyTorch has used its GPU, and cannot change its allocator now. Restart it"
        if reason is None:
            check_fits(self._rmm, memory)
            _check_installed(wanted.get(LIBRARIES, ()))
            _install(worker, with_bytes(wanted, memory))
        skipped = f"The RMM settings were not applied to the GPU worker {worker.name}: {reason}."
        return [reason and skipped, starvation_warning(self._rmm, memory)]


def settings_of(worker: Worker) -> Options:
    """Return the RMM settings that a worker was started with, or was given by us."""
    setup = dask_cuda_setup(worker)
    given = {option: getattr(setup, name, None) for option, name in _SETUP_NAMES.items()}
    return _applied.get(worker) or {option: value for option, value in given.items() if value}


def _current_options(worker: Worker, has_gpu: bool) -> Options:
    current = settings_of(worker)
    if has_gpu and not current:
        import rmm

        resource = rmm.mr.get_current_device_resource()
        if not isinstance(resource, rmm.mr.CudaMemoryResource):
            return {"memory resource": type(resource).__name__}
    return current


def _torch_has_allocated() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _check_installed(libraries: Iterable[str]) -> None:
    """dask-cuda would find out only once it has made the pool, which cannot be undone."""
    for name in libraries:
        if not find_spec(name):
            raise HeteroError(f"{name}_allocator needs {name} there. Install it, or turn that off.")


def _install(worker: Worker, options: Options) -> None:
    from dask_cuda.plugins import RMMSetup

    arguments = {"async_alloc": False, "managed_memory": False}
    arguments |= {_SETUP_NAMES[option]: value for option, value in options.items()}
    unset = dict.fromkeys([*_SETUP_NAMES.values(), "log_directory"])
    RMMSetup(**unset | arguments, track_allocations=False).setup(worker)
    _applied[worker] = options


def _normalized(options: Options, gpu_memory: int) -> Options:
    """Make options comparable: dask-cuda rewrites sizes as bytes, rounded down to 256."""
    sizes = ("_size", "_threshold")
    options = options | {LIBRARIES: sorted(options.get(LIBRARIES, ()))}
    return {
        name: in_bytes(value, gpu_memory or 2**40) // 256 if name.endswith(sizes) else value
        for name, value in options.items()
    }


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
    """Keep CUDA's default pool, which XGBoost uses, from being emptied at each synchronization."""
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
