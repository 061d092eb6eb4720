"""Finding out what is at a NameNode's address, once a call to it has failed.

hdfs-native reports a wrong port, a restart and a demand for Kerberos all as a lost connection.
"""

import socket
import struct
from enum import Enum

# The opening of Hadoop's RPC version 9, then a SASL request for the ways to log in.
_HEADER = b"\x08\x02\x10\x00\x18\x41\x22\x10" + bytes(16) + b"\x28\x01"
_NEGOTIATE = b"\x10\x01"
_BODY = b"".join(bytes([len(part)]) + part for part in (_HEADER, _NEGOTIATE))
_GREETING = b"hrpc\x09\x00\xdf" + struct.pack(">I", len(_BODY)) + _BODY


class Found(Enum):
    KERBEROS = "answers, and asks for Kerberos"
    OPEN = "answers"
    DOWN = "refuses connections"
    UNKNOWN = "is not a known host"
    UNREACHABLE = "cannot be reached"
    FROZEN = "accepts connections but does not answer"
    HANGS_UP = "closes connections without an answer"
    STRANGER = "does not speak Hadoop's RPC protocol"


def probe(address: str, seconds: float) -> Found:
    """Greet "host:port" as a Hadoop client would."""
    host, _, port = address.rpartition(":")
    try:
        connection = socket.create_connection((host.strip("[]"), int(port)), timeout=seconds)
    except ConnectionRefusedError:
        return Found.DOWN
    except (socket.gaierror, ValueError):
        return Found.UNKNOWN
    except OSError:
        return Found.UNREACHABLE
    try:
        with connection, connection.makefile("rb") as reply:
            connection.sendall(_GREETING)
            if len(prefix := reply.read(4)) < 4:
                return Found.HANGS_UP
            if not 0 < (size := int.from_bytes(prefix)) < 2**16:
                return Found.STRANGER
            return Found.KERBEROS if b"KERBEROS" in reply.read(size) else Found.OPEN
    except TimeoutError:
        return Found.FROZEN
    except OSError:
        return Found.HANGS_UP
