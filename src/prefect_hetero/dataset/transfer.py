"""Transfers packed rows through shared memory when both workers are on the same host.

Over a socket, all of a matrix would pass through the one event loop of its GPU worker. Instead the
sender writes the rows to a file in memory, and the receiver maps it by way of `/proc`. The file has
no name, so nothing is left of it however the two processes end.
"""

import mmap
import os
import time
import uuid
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from distributed.comm import get_address_host
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize

from prefect_hetero.dataset.partitions import Partition

_MIN_SHARED_BYTES = 2**20
_DISABLED_SECONDS = 600

_disabled_until = 0.0


class ShareablePartition(dict[str, Any]):
    """A partition that is fetched once and then dropped, so it may go through shared memory."""

    was_shared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ShareablePartition, (dict(self),)


def shareable(partition: Partition) -> Partition:
    rows = partition["data"]
    return (
        ShareablePartition(partition)
        if isinstance(rows, np.ndarray) and rows.nbytes >= _MIN_SHARED_BYTES
        else partition
    )


@dask_serialize.register(ShareablePartition)  # type: ignore[untyped-decorator]
def _send(partition: ShareablePartition, context: dict[str, Any] | None = None) -> tuple[Any, Any]:
    global _disabled_until
    rest, location = dict(partition), None
    if _is_on_this_host(context or {}):
        if partition.was_shared:
            # Dask asks again after a failed transfer. Two containers, or two users, may share an
            # address and yet not see each other's files.
            _disabled_until = time.monotonic() + _DISABLED_SECONDS
        elif time.monotonic() >= _disabled_until:
            with suppress(OSError):
                location = _write_shared(partition)
                del rest["data"]
    header, frames = serialize(rest, ("pickle",), context=context, iterate_collection=False)
    return {"rest": header, "location": location}, frames


@dask_deserialize.register(ShareablePartition)  # type: ignore[untyped-decorator]
def _receive(header: dict[str, Any], frames: list[Any]) -> Partition:
    partition: Partition = deserialize(header["rest"], frames)
    return (
        partition | {"data": _map_shared(*header["location"])}
        if header["location"]
        else ShareablePartition(partition)
    )


def _is_on_this_host(context: dict[str, Any]) -> bool:
    ends = [context.get(end, {}).get("address") for end in ("sender", "recipient")]
    return hasattr(os, "memfd_create") and all(ends) and len(set(map(get_address_host, ends))) == 1


def _write_shared(partition: ShareablePartition) -> tuple[str, str, tuple[int, ...]]:
    """Dask keeps the partition until the receiver has it, and the partition keeps the file open."""
    name, rows = f"prefect-hetero-{uuid.uuid4().hex}", np.ascontiguousarray(partition["data"])
    descriptor = os.memfd_create(name)
    weakref.finalize(partition, os.close, descriptor)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(rows.data)
    partition.was_shared = True
    return f"/proc/{os.getpid()}/fd/{descriptor}", name, rows.shape


def _map_shared(path: str, name: str, shape: tuple[int, ...]) -> Any:
    """Map the sender's file. After any OSError, Dask fetches the partition again."""
    # In another container, the same process id may belong to another process.
    if name not in os.readlink(path):
        raise FileNotFoundError(f"{path} is not the sender's shared memory.")
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, "float32").reshape(shape)
