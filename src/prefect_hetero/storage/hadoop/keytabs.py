"""Whose keys a keytab holds, and which of them to log in with."""

import io
import struct
from collections.abc import Sequence

from prefect_hetero.errors import HeteroError

_MAGIC = b"\x05\x02"


def principals_in(keytab: bytes) -> list[str]:
    """List the principals of a keytab in MIT's format. Anything else is a ValueError."""
    stream = io.BytesIO(keytab)
    if stream.read(2) != _MAGIC:
        raise ValueError("it is not a keytab")
    names = []
    try:
        while (header := stream.read(4)) and (size := struct.unpack(">i", header)[0]):
            entry = _exactly(stream, abs(size))
            # A negative size marks the hole that a deleted entry left.
            if size > 0:
                names.append(_principal(io.BytesIO(entry)))
    except (struct.error, UnicodeDecodeError):
        raise ValueError("it is cut short or damaged") from None
    if not names:
        raise ValueError("it holds no keys")
    return list(dict.fromkeys(names))


def _principal(entry: io.BytesIO) -> str:
    realm, *parts = (_exactly(entry, _count(entry)).decode() for _ in range(_count(entry) + 1))
    return f"{'/'.join(parts)}@{realm}"


def _count(stream: io.BytesIO) -> int:
    return int(struct.unpack(">H", stream.read(2))[0])


def _exactly(stream: io.BytesIO, size: int) -> bytes:
    return bytes(struct.unpack(f"{size}s", stream.read(size))[0])


def choose_principal(
    held: Sequence[str], principal: str | None, user: str | None, source: str
) -> str:
    """Return the one principal of `held` that fits what was asked for.

    >>> choose_principal(["ada@LAKE", "etl/node1@LAKE"], None, "etl", "The keytab")
    'etl/node1@LAKE'
    """
    fitting = [
        name
        for name in held
        if principal in (None, name, name.rpartition("@")[0])
        and user in (None, name, name.rpartition("@")[0], name.rpartition("@")[0].split("/")[0])
    ]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise HeteroError(
            f"{source} holds several principals: {', '.join(fitting)}. Name one as `principal`."
        )
    asked = [f"{k} {v}" for k, v in (("principal", principal), ("user", user)) if v]
    raise HeteroError(
        f"{source} is for {', '.join(held)}, but the settings ask for {' and '.join(asked)}. "
        "Give the credentials that belong to that name, or correct the name."
    )
