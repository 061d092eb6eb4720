"""What a failure of hdfs-native means, and what to tell the user."""

import errno
import re
from collections.abc import Mapping
from enum import Enum, auto

from prefect_hetero.storage.hadoop.deadline import Stalled
from prefect_hetero.storage.hadoop.probe import Found


class Kind(Enum):
    PATH = auto()
    REFUSED = auto()
    LOGIN = auto()
    CONNECTION = auto()
    NOT_READY = auto()
    DATANODE = auto()
    OTHER = auto()


PASSING = (Kind.CONNECTION, Kind.NOT_READY, Kind.DATANODE)

# The library raises RuntimeError for most of these. The first match decides.
_SIGNS = (
    (Kind.PATH, r"is not a directory\)|ParentNotDirectory|NotEmptyDirectory|is not empty"),
    (Kind.REFUSED, r"AccessControlException|AuthorizationException"),
    (Kind.OTHER, r"InvalidPathException|QuotaExceeded"),
    (Kind.NOT_READY, r"SafeModeException|StandbyException|RetriableException"),
    (Kind.LOGIN, r"GSSAPIError|SASLError|SaslException|NoSASLMechanism|GSS initiate failed"),
    (Kind.DATANODE, r"DataTransferError|DataNode|datanode|BlocksNotFound|Checksum|complete file"),
    (Kind.CONNECTION, r"^IOError\(|RPC listener"),
)


def summary(error: BaseException) -> str:
    r"""Return the error's words without Rust's wrapping or Java's stack trace.

    >>> summary(RuntimeError('RPCError("a.b.SomeException", "No \\"x\\".\\n\\tat a.b.C")'))
    'SomeException: No "x"'
    """
    text = re.split(r"\n|\\n", str(error).strip(), maxsplit=1)[0].replace('\\"', '"')
    text = re.sub(r'^\w*RPCError\("(?:\w+\.)*([\w$]+)", "(.*?)(?:"\))?$', r"\1: \2", text)
    return text.rstrip(". ")


def classify(error: Exception) -> Kind:
    if isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError):
        return Kind.PATH
    if isinstance(error, Stalled | OSError):
        return Kind.CONNECTION
    # Without paths, since a file may bear any name.
    words = re.sub(r"/\S*", "", summary(error))
    return next((kind for kind, sign in _SIGNS if re.search(sign, words)), Kind.OTHER)


def path_error(error: Exception, path: str) -> OSError:
    """Return what a local disk would raise."""
    words = summary(error)
    if "is not empty" in words:
        return OSError(errno.ENOTEMPTY, "Directory not empty", path)
    if "is not a file" in words or "exists as a directory" in words:
        return IsADirectoryError(errno.EISDIR, "Is a directory", path)
    if isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, "File exists", path)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file or directory", path)
    return NotADirectoryError(errno.ENOTDIR, "Not a directory", path)


def advice(kind: Kind, error: Exception, waited: float) -> str:
    """Word a failure that the NameNodes' addresses do not account for."""
    words = "no answer" if isinstance(error, Stalled) else summary(error)
    if kind is Kind.REFUSED:
        words = words.removeprefix("AccessControlException: ")
        return f"HDFS refused access ({words}). Log in as a user who has it, or ask the owner."
    if kind is Kind.LOGIN:
        return f"The Kerberos login failed ({words}). Check the principal, and krb5.conf."
    if kind is Kind.NOT_READY:
        return (
            f"No NameNode is ready ({words}). Check that one is active and out of safe mode, or "
            f"raise `timeout_seconds` from {waited:g}."
        )
    if kind in PASSING:
        return (
            f"The NameNode answers, but the call did not succeed ({words}). "
            "Check that the DataNodes and the KDC are up, and that this machine can reach them."
        )
    return f"HDFS failed ({words})."


def advice_on_namenodes(found: Mapping[str, Found], waited: float) -> str:
    """Word the state of NameNodes of which none answers."""
    states = set(found.values())
    if states <= {Found.STRANGER, Found.HANGS_UP}:
        remedy = "Check the port: it must be the RPC port (often 8020 or 9000), not the web port."
    elif states == {Found.UNKNOWN}:
        remedy = "Check the host. For a name service, set HADOOP_CONF_DIR or `conf_dir`."
    elif Found.FROZEN in states:
        remedy = f"It was silent for {waited:g} s. Check its health, or raise `timeout_seconds`."
    else:
        remedy = f"Tried for {waited:g} s. Check the host and port, and that the NameNode runs."
    said = ", and ".join(f"{address} {state.value}" for address, state in found.items())
    return f"The NameNode at {said}. {remedy}"
