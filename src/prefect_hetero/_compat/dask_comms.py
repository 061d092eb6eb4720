"""Keeps a Dask connection open while its peer is stalled.

Dask has Linux drop a connection whose data is not taken within `distributed.comm.timeouts.tcp`,
even if the peer's host answers. That setting is for a whole process and for new connections only,
so we reach for the socket.
"""

import socket
from contextlib import suppress

from distributed.comm import Comm

from prefect_hetero._compat.verify import require

require("distributed.comm.tcp:TCP.stream")

_LONGEST_MS = 2**31 - 1


def allow_stall(comm: Comm | None, seconds: float) -> None:
    """Let the peer leave what we send unread for at least this long."""
    connection = getattr(getattr(comm, "stream", None), "socket", None)
    if connection is not None and (option := getattr(socket, "TCP_USER_TIMEOUT", None)):
        with suppress(OSError):
            limit = max(connection.getsockopt(socket.IPPROTO_TCP, option), 1000 * seconds)
            connection.setsockopt(socket.IPPROTO_TCP, option, int(min(limit, _LONGEST_MS)))
