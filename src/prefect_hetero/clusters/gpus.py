"""The NVIDIA cards that this process may use. Looking creates no CUDA context."""

import functools
import glob
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import pynvml

from prefect_hetero.errors import HeteroError

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# What a sound driver answers to a question that it has no answer to.
_UNKNOWN = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound)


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
    """List the cards that `setting`, or else this process's environment, leaves visible."""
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
            f"The host {socket.gethostname()} has an NVIDIA card, but its driver says: {error}. "
            "Repair it until `nvidia-smi` works, or hide the card with CUDA_VISIBLE_DEVICES=''."
        ) from None


@functools.cache
def current_gpu() -> GPUInfo | None:
    """Return the GPU that this process computes on, which is the first that CUDA sees."""
    first = next(iter(visible_gpus()), None)
    if first and first.id.isdigit() and _cuda_may_reorder() and (uuid := _first_in_cuda()):
        return _read(uuid)
    return first


def current_gpu_now() -> GPUInfo | None:
    """The same, with the memory that is free at this moment."""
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
    """Of a GPU in MIG mode, CUDA uses the first instance, and a container may see no more."""
    with suppress(*_UNKNOWN):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                    return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
    return None


def free_cupy_pool() -> None:
    """Hand back what CuPy keeps of arrays that are gone. XGBoost and others cannot use it."""
    if (
        (cupy := sys.modules.get("cupy"))
        and hasattr(cupy, "get_default_memory_pool")
        and current_gpu()
    ):
        cupy.get_default_memory_pool().free_all_blocks()
