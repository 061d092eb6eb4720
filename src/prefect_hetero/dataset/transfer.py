"""Packed rows on their way to a GPU worker. On one host they go through shared memory.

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

from prefect_hetero.dataset.partitions import Part

_SMALLEST = 2**20
_PAUSE_SECONDS = 600

_paused_until = 0.0


class Block(dict[str, Any]):
    """A part that is fetched once, and then dropped."""

    lent = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (dict(self),)


def as_block(part: Part) -> Part:
    rows = part["data"]
    return Block(part) if isinstance(rows, np.ndarray) and rows.nbytes >= _SMALLEST else part


@dask_serialize.register(Block)  # type: ignore[untyped-decorator]
def _send(block: Block, context: dict[str, Any] | None = None) -> tuple[Any, Any]:
    global _paused_until
    part, place = dict(block), None
    if _is_on_this_host(context or {}):
        if block.lent:
            # Dask asks again after a failed transfer. Two containers, or two users, may share an
            # address and yet not see each other's files.
            _paused_until = time.monotonic() + _PAUSE_SECONDS
        elif time.monotonic() >= _paused_until:
            with suppress(OSError):
                place = _lend(block)
                del part["data"]
    header, frames = serialize(part, ("pickle",), context=context, iterate_collection=False)
    return {"rest": header, "place": place}, frames


@dask_deserialize.register(Block)  # type: ignore[untyped-decorator]
def _receive(header: dict[str, Any], frames: list[Any]) -> Part:
    part: Part = deserialize(header["rest"], frames)
    return part | {"data": _borrow(*header["place"])} if header["place"] else Block(part)


def _is_on_this_host(context: dict[str, Any]) -> bool:
    ends = [context.get(end, {}).get("address") for end in ("sender", "recipient")]
    return hasattr(os, "memfd_create") and all(ends) and len(set(map(get_address_host, ends))) == 1


def _lend(block: Block) -> tuple[str, str, tuple[int, ...]]:
    """Dask holds on to a block until the receiver has it, and the block holds on to the file."""
    name, rows = f"prefect-hetero-{uuid.uuid4().hex}", np.ascontiguousarray(block["data"])
    descriptor = os.memfd_create(name)
    weakref.finalize(block, os.close, descriptor)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(rows.data)
    block.lent = True
    return f"/proc/{os.getpid()}/fd/{descriptor}", name, rows.shape


def _borrow(path: str, name: str, shape: tuple[int, ...]) -> Any:
    """Any OSError has Dask fetch the block again."""
    # In another container, that may be the number of some other process.
    if name not in os.readlink(path):
        raise FileNotFoundError(f"{path} is not the sender's shared memory.")
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, "float32").reshape(shape)
