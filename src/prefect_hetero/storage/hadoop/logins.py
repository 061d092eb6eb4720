"""The identity under which this process connects to HDFS."""

import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.hadoop.kerberos import (
    KerberosError,
    choose_principal,
    principals_in,
    ticket_in,
)
from prefect_hetero.storage.hadoop.settings import Settings

_USER_VARIABLE = "HADOOP_USER_NAME"


@dataclass(frozen=True)
class Login:
    """A Kerberos identity. With neither path, it comes from the process's defaults."""

    principal: str | None = None
    keytab: str | None = None
    cache: str | None = None


def kerberos_login(settings: Settings) -> Login:
    """Check the credentials as they are now, without asking the KDC.

    An open connection outlives its ticket, so without this a run would fail, or switch to another
    user, only when the NameNode happened to close the connection.
    """
    principal = settings.principal
    if principal and "/_HOST" in principal:
        principal = principal.replace("/_HOST", f"/{socket.getfqdn().lower()}")
    if content := settings.keytab_content:
        name = choose_principal(principals_in(content), principal, settings.user, "The keytab")
        return Login(name, keytab=_keytab_path(content))
    if settings.keytab:
        path = os.path.expanduser(settings.keytab.removeprefix("FILE:"))
        source = f"The keytab {path}"
        return Login(choose_principal(_read(path), principal, settings.user, source), keytab=path)
    if not settings.has_kerberos_login and os.environ.get("HADOOP_TOKEN_FILE_LOCATION"):
        return Login()
    cache = settings.kerb_ticket and os.path.expanduser(settings.kerb_ticket)
    source = f"ticket cache {cache}" if cache else "default ticket cache"
    held = _ticket_holder(cache, source)
    return Login(choose_principal([held], principal, settings.user, f"The {source}"), cache=cache)


def _read(keytab: str) -> list[str]:
    try:
        return principals_in(Path(keytab).read_bytes())
    except FileNotFoundError:
        raise HeteroError(
            f"The keytab {keytab} does not exist. Put it on every worker that reads or writes, "
            "or give its content as `keytab_content`."
        ) from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise HeteroError(
            f"The keytab {keytab} cannot be read: {reason}. Give a keytab that this user may read."
        ) from None


def _ticket_holder(cache: str | None, source: str) -> str:
    try:
        ticket = ticket_in(cache)
        if ticket.seconds_left:
            return ticket.principal
    except KerberosError as error:
        if "expired" not in str(error):
            raise HeteroError(
                f"There is no Kerberos ticket in the {source} ({error}). Run `kinit` on that "
                "machine, or give the HDFS Block a keytab."
            ) from None
    raise HeteroError(
        f"The Kerberos ticket in the {source} has expired. Run `kinit` on that machine, or give "
        "the HDFS Block a keytab, with which tickets renew themselves."
    )


_keytab_files: dict[bytes, tuple[IO[bytes], str]] = {}


def _keytab_path(content: bytes) -> str:
    """Return a path that only this user can read, as Kerberos takes keytabs by path alone."""
    if content not in _keytab_files:
        file: IO[bytes]
        if hasattr(os, "memfd_create"):
            # It is on no disk and in no folder, so even a killed worker leaves nothing behind.
            file = os.fdopen(os.memfd_create("keytab"), "wb")
            os.fchmod(file.fileno(), 0o600)
            path = f"/proc/self/fd/{file.fileno()}"
        else:
            file = tempfile.NamedTemporaryFile(suffix=".keytab")  # noqa: SIM115
            path = file.name
        file.write(content)
        file.flush()
        _keytab_files.setdefault(content, (file, path))
    return _keytab_files[content][1]


class _UserLock:
    """Lets one user's calls run at a time, on an HDFS without Kerberos.

    There, hdfs-native takes the user from the environment whenever it connects, and any call may
    have to connect again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls = 0
        self._user: str | None = None
        self._before: str | None = None

    @contextmanager
    def acting_as(self, user: str | None) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls or self._user == user)
            if not self._calls and user:
                self._before = os.environ.get(_USER_VARIABLE)
                os.environ[_USER_VARIABLE] = user
            self._user = user
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                if not self._calls:
                    self._restore()
                    self._changed.notify_all()

    def after_fork(self) -> None:
        """Forget the calls of threads that do not exist in the child."""
        self._changed = threading.Condition()
        self._calls = 0
        self._restore()

    def _restore(self) -> None:
        if self._user and self._before is None:
            os.environ.pop(_USER_VARIABLE, None)
        elif self._user and self._before is not None:
            os.environ[_USER_VARIABLE] = self._before
        self._user = None


user_lock = _UserLock()
os.register_at_fork(after_in_child=user_lock.after_fork)
