"""The NVIDIA GPUs of this process, whether our libraries run on them, and the CPU fallback.

Nothing here creates a CUDA context.
"""

import functools
import glob
import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any
from uuid import UUID

import pynvml

from prefect_hetero.errors import HeteroError

if TYPE_CHECKING:
    from prefect_hetero.placement.context import PlacementContext

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# What a working driver raises for a query that it does not support.
_UNKNOWN = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound)
RAPIDS = ("cupy", "cudf")
LIBRARIES = (*RAPIDS, "xgboost")

# The minimum driver version and compute capability that RAPIDS supports, by CUDA's major version.
_MINIMUM = {12: (535, 7.0), 13: (580, 7.5)}
_BUILDS = {"cupy": "cupy-cuda{}x", "cudf": "cudf-cu{}"}


@dataclass(frozen=True)
class GPUInfo:
    """One GPU, or one MIG instance. What the driver does not report is 0 or empty.

    Attributes:
        id: Its name in CUDA_VISIBLE_DEVICES. An index counts in NVML's order, that of the bus.
        memory: 0 if it has none of its own.
        cuda: The newest CUDA that the driver runs.
        capability: The compute capability.
    """

    id: str
    name: str
    memory: int
    free: int
    uuid: str = ""
    driver: str = ""
    cuda: tuple[int, int] | None = None
    capability: float = 0


def visible_ids(setting: str | None, count: int) -> list[str]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that is invalid.

    >>> visible_ids(None, 2), visible_ids("1,5,0", 2), visible_ids("-1", 2)
    (['0', '1'], ['1'], [])
    """
    if setting is None:
        return [str(index) for index in range(count)]
    ids = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.startswith(("GPU-", "MIG-")) or (entry.isdigit() and int(entry) < count)):
            break
        ids.append(entry)
    return ids


def visible_gpus(setting: str | None = None) -> list[GPUInfo]:
    """List the GPUs that `setting`, or else this process's environment, leaves visible."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES") if setting is None else setting
    if setting is not None and setting.strip() in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        return [_read(id) for id in visible_ids(setting, pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER and not glob.glob("/dev/nvidia[0-9]*"):
            return []
        raise HeteroError(
            f"The host {socket.gethostname()} has an NVIDIA GPU, but its driver says: {error}. "
            "Repair it until `nvidia-smi` works, or hide the GPU with CUDA_VISIBLE_DEVICES=''."
        ) from None


@functools.cache
def current_gpu() -> GPUInfo | None:
    """Return the GPU that this process computes on, which is the first that CUDA sees."""
    first = next(iter(visible_gpus()), None)
    if first and first.id.isdigit() and _cuda_may_reorder() and (uuid := _first_in_cuda()):
        return _read(uuid)
    return first


def current_gpu_now() -> GPUInfo | None:
    """Return `current_gpu()` with the memory that is free at this moment."""
    gpu = current_gpu()
    return gpu and _read(gpu.id)


def _cuda_may_reorder() -> bool:
    """By default CUDA numbers the fastest GPU first. Equal ones stay in the order of the bus."""
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return not by_bus and len(set(map(pynvml.nvmlDeviceGetName, handles))) > 1


def _first_in_cuda() -> str | None:
    try:
        from cuda.bindings import driver
    except ImportError:
        return None
    if driver.cuInit(0)[0]:
        return None
    failed, uuid = driver.cuDeviceGetUuid(driver.cuDeviceGet(0)[1])
    return None if failed else f"GPU-{UUID(bytes=uuid.bytes)}"


def _read(id: str) -> GPUInfo:
    handle: Any = (
        pynvml.nvmlDeviceGetHandleByIndex(int(id))
        if id.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(id)
    )
    if not id.startswith("MIG-") and (instance := _mig_instance(handle)):
        return _read(pynvml.nvmlDeviceGetUUID(instance))
    total = free = 0
    cuda, capability = None, 0.0
    with suppress(*_UNKNOWN):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    with suppress(*_UNKNOWN):
        cuda = divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2() // 10, 100)
    with suppress(*_UNKNOWN):
        is_instance = pynvml.nvmlDeviceIsMigDeviceHandle(handle)
        whole = (
            pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_instance else handle
        )
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(whole)
        capability = major + minor / 10
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return GPUInfo(
        id, name, total, free, uuid, pynvml.nvmlSystemGetDriverVersion(), cuda, capability
    )


def _mig_instance(handle: Any) -> Any:
    """In MIG mode, CUDA uses a GPU's first instance, and a container may see only that one."""
    with suppress(*_UNKNOWN):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                    return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
    return None


def free_cupy_pool() -> None:
    """Release the memory that CuPy caches for freed arrays, which other libraries cannot use."""
    if (
        (cupy := sys.modules.get("cupy"))
        and hasattr(cupy, "get_default_memory_pool")
        and current_gpu()
    ):
        cupy.get_default_memory_pool().free_all_blocks()


def installed_builds(libraries: Iterable[str] = LIBRARIES) -> dict[str, int]:
    """Return the major version of CUDA that each library was built for, without importing it."""
    builds = {}
    for library in libraries:
        for major in _MINIMUM:
            with suppress(metadata.PackageNotFoundError):
                if library in _BUILDS:
                    metadata.distribution(_BUILDS[library].format(major))
                    builds[library] = major
                # XGBoost's wheel shows its CUDA only in the NCCL that it requires.
                elif re.search(rf"nccl-cu{major}\b", " ".join(metadata.requires(library) or ())):
                    builds[library] = major
    return builds


def incompatibility(gpu: GPUInfo, builds: Mapping[str, int]) -> str | None:
    """Say why these builds cannot run on a GPU. Values the driver does not report pass."""
    if not builds:
        return None
    major = max(builds.values())
    names = " and ".join(library for library in builds if builds[library] == major)
    driver, capability = _MINIMUM[major]
    older = f"nstall the `gpu-cu{major - 1}` extra of prefect-hetero in place of `gpu`"
    minimum_driver, minimum_capability = _MINIMUM[min(_MINIMUM)]
    if 0 < gpu.capability < capability:
        remedy = f"I{older}" if gpu.capability >= minimum_capability else "Use a newer GPU"
        return (
            f"The CUDA {major} build of {names} needs compute capability {capability}, but the "
            f"{gpu.name} has {gpu.capability}. {remedy}."
        )
    if gpu.cuda and gpu.cuda[0] < major:
        remedy = f", or i{older}" if gpu.cuda[0] in _MINIMUM else f" to at least {minimum_driver}"
        return (
            f"The CUDA {major} build of {names} needs driver {driver} or later, but driver "
            f"{gpu.driver} runs only CUDA {gpu.cuda[0]}.{gpu.cuda[1]}. Upgrade the driver{remedy}."
        )
    return None


def check_builds(gpus: Iterable[GPUInfo], libraries: Iterable[str]) -> None:
    """Fail early and with a remedy, where CUDA would fail in the middle of a run with none."""
    for gpu in gpus:
        if problem := incompatibility(gpu, installed_builds(libraries)):
            raise HeteroError(problem)


@functools.cache
def usable_gpu() -> GPUInfo | None:
    """Return this process's GPU, once it is known that our libraries can run on it."""
    if gpu := current_gpu():
        check_builds([gpu], LIBRARIES)
    return gpu


def fall_back_to_cpu(context: "PlacementContext", worker: str) -> None:
    """Warn that a GPU worker without a GPU uses its CPU, or raise if `require_gpu` is set."""
    # The version probe imports this module on the scheduler, where importing Prefect would stall.
    from prefect_hetero.diagnostics.progress import warn

    if context.require_gpu:
        raise HeteroError(
            f"The cluster has require_gpu=True, but the GPU worker {worker} has no GPU. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES there, or turn require_gpu off."
        )
    warn(f"The GPU worker {worker} has no GPU, so it falls back to its CPU.", once=True)
