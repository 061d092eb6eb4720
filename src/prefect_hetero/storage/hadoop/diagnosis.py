"""Classifies hdfs-native's errors, and words them for the user.

hdfs-native reports a wrong port, a restart and a demand for Kerberos all as a lost connection, so
after a failed call `probe` finds out what is at the NameNode's address.
"""

import errno
import re
import socket
import struct
from collections.abc import Mapping
from enum import Enum, auto

from prefect_hetero.storage.hadoop.deadline import Stalled

# The opening of Hadoop's RPC version 9, then a SASL request for the ways to log in.
_HEADER = b"\x08\x02\x10\x00\x18\x41\x22\x10" + bytes(16) + b"\x28\x01"
_NEGOTIATE = b"\x10\x01"
_BODY = b"".join(bytes([len(part)]) + part for part in (_HEADER, _NEGOTIATE))
_HANDSHAKE = b"hrpc\x09\x00\xdf" + struct.pack(">I", len(_BODY)) + _BODY


class NameNodeState(Enum):
    KERBEROS = "answers, and asks for Kerberos"
    OPEN = "answers"
    DOWN = "refuses connections"
    UNKNOWN = "is not a known host"
    UNREACHABLE = "cannot be reached"
    FROZEN = "accepts connections but does not answer"
    HANGS_UP = "closes connections without an answer"
    NOT_HADOOP_RPC = "does not speak Hadoop's RPC protocol"


def probe(address: str, seconds: float) -> NameNodeState:
    """Send the Hadoop RPC handshake to "host:port", and classify the reply."""
    host, _, port = address.rpartition(":")
    try:
        connection = socket.create_connection((host.strip("[]"), int(port)), timeout=seconds)
    except ConnectionRefusedError:
        return NameNodeState.DOWN
    except (socket.gaierror, ValueError):
        return NameNodeState.UNKNOWN
    except OSError:
        return NameNodeState.UNREACHABLE
    try:
        with connection, connection.makefile("rb") as reply:
            connection.sendall(_HANDSHAKE)
            if len(prefix := reply.read(4)) < 4:
                return NameNodeState.HANGS_UP
            if not 0 < (size := int.from_bytes(prefix)) < 2**16:
                return NameNodeState.NOT_HADOOP_RPC
            return NameNodeState.KERBEROS if b"KERBEROS" in reply.read(size) else NameNodeState.OPEN
    except TimeoutError:
        return NameNodeState.FROZEN
    except OSError:
        return NameNodeState.HANGS_UP


class FailureKind(Enum):
    PATH = auto()
    REFUSED = auto()
    LOGIN = auto()
    CONNECTION = auto()
    NOT_READY = auto()
    DATANODE = auto()
    OTHER = auto()


TRANSIENT = (FailureKind.CONNECTION, FailureKind.NOT_READY, FailureKind.DATANODE)

# The library raises RuntimeError for most of these. The first match decides.
_PATTERNS = (
    (FailureKind.PATH, r"is not a directory\)|ParentNotDirectory|NotEmptyDirectory|is not empty"),
    (FailureKind.REFUSED, r"AccessControlException|AuthorizationException"),
    (FailureKind.OTHER, r"InvalidPathException|QuotaExceeded"),
    (FailureKind.NOT_READY, r"SafeModeException|StandbyException|RetriableException"),
    (FailureKind.LOGIN, r"GSSAPIError|SASLError|SaslException|NoSASLMechanism|GSS initiate failed"),
    (
        FailureKind.DATANODE,
        r"DataTransferError|DataNode|datanode|BlocksNotFound|Checksum|complete file",
    ),
    (FailureKind.CONNECTION, r"^IOError\(|RPC listener"),
)


def summary(error: BaseException) -> str:
    r"""Return the error's message without Rust's wrapping or Java's stack trace.

    >>> summary(RuntimeError('RPCError("a.b.SomeException", "No \\"x\\".\\n\\tat a.b.C")'))
    'SomeException: No "x"'
    """
    text = re.split(r"\n|\\n", str(error).strip(), maxsplit=1)[0].replace('\\"', '"')
    text = re.sub(r'^\w*RPCError\("(?:\w+\.)*([\w$]+)", "(.*?)(?:"\))?$', r"\1: \2", text)
    return text.rstrip(". ")


def classify(error: Exception) -> FailureKind:
    if isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError):
        return FailureKind.PATH
    if isinstance(error, Stalled | OSError):
        return FailureKind.CONNECTION
    # Remove paths, since a file's name could match any of the patterns.
    message = re.sub(r"/\S*", "", summary(error))
    return next(
        (kind for kind, pattern in _PATTERNS if re.search(pattern, message)), FailureKind.OTHER
    )


def path_error(error: Exception, path: str) -> OSError:
    """Return the OSError that a local file system would raise."""
    message = summary(error)
    if "is not empty" in message:
        return OSError(errno.ENOTEMPTY, "Directory not empty", path)
    if "is not a file" in message or "exists as a directory" in message:
        return IsADirectoryError(errno.EISDIR, "Is a directory", path)
    if isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, "File exists", path)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file or directory", path)
    return NotADirectoryError(errno.ENOTDIR, "Not a directory", path)


def advice(kind: FailureKind, error: Exception, waited: float) -> str:
    """Return the message for a failure that probing the NameNodes did not explain."""
    message = "no answer" if isinstance(error, Stalled) else summary(error)
    if kind is FailureKind.REFUSED:
        message = message.removeprefix("AccessControlException: ")
        return f"HDFS refused access ({message}). Log in as a user who has it, or ask the owner."
    if kind is FailureKind.LOGIN:
        return f"The Kerberos login failed ({message}). Check the principal, and krb5.conf."
    if kind is FailureKind.NOT_READY:
        return (
            f"No NameNode is ready ({message}). Check that one is active and out of safe mode, or "
            f"raise `timeout_seconds` from {waited:g}."
        )
    if kind in TRANSIENT:
        return (
            f"The NameNode answers, but the call did not succeed ({message}). "
            "Check that the DataNodes and the KDC are up, and that this machine can reach them."
        )
    return f"HDFS failed ({message})."


def advice_on_namenodes(found: Mapping[str, NameNodeState], waited: float) -> str:
    """Return the message for NameNodes of which none answers."""
    states = set(found.values())
    if states <= {NameNodeState.NOT_HADOOP_RPC, NameNodeState.HANGS_UP}:
        remedy = "Check the port: it must be the RPC port (often 8020 or 9000), not the web port."
    elif states == {NameNodeState.UNKNOWN}:
        remedy = "Check the host. For a name service, set HADOOP_CONF_DIR or `conf_dir`."
    elif NameNodeState.FROZEN in states:
        remedy = f"It was silent for {waited:g} s. Check its health, or raise `timeout_seconds`."
    else:
        remedy = f"Tried for {waited:g} s. Check the host and port, and that the NameNode runs."
    description = ", and ".join(f"{address} {state.value}" for address, state in found.items())
    return f"The NameNode at {description}. {remedy}"
