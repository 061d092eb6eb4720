"""The NVIDIA cards that this process may use. Looking creates no CUDA context."""

import functools
import glob
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from prefect_hetero.errors import HeteroError

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Card:
    """One GPU. `id` names it as CUDA_VISIBLE_DEVICES does; sizes are 0 if it has no own."""

    id: str
    name: str
    memory: int
    free: int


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


def visible_cards(setting: str | None = None) -> list[Card]:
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
def card() -> Card | None:
    """Return the card that this process computes on, which is the first that it can see."""
    return next(iter(visible_cards()), None)


def _read(id: str) -> Card:
    handle: Any = (
        pynvml.nvmlDeviceGetHandleByIndex(int(id))
        if id.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(id)
    )
    total = free = 0
    with suppress(pynvml.NVMLError_NotSupported):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    return Card(id, pynvml.nvmlDeviceGetName(handle), total, free)
