"""Inspects Kerberos keytabs and ticket caches.

hdfs-native needs the principal of a ticket cache, and cannot report why a keytab failed. Both come
from the system's Kerberos library, which hdfs-native logs in with. Its Python bindings have no
Linux wheels, so it is called through ctypes.
"""

import ctypes
import functools
import io
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

from prefect_hetero.errors import HeteroError

_KEYTAB_MAGIC = b"\x05\x02"
_INITIATE = 1
_MECHANISM_CODE = 2
_CREDENTIALS_EXPIRED = 11 << 16
# Larger than any build's `krb5_creds`, whose fields we never read.
_CREDS_SIZE = 1024


class KerberosError(Exception):
    """A failure in the Kerberos library, with its own message."""


class Ticket(NamedTuple):
    principal: str
    seconds_left: int


class _Buffer(ctypes.Structure):
    _fields_ = (("length", c_size_t), ("value", c_void_p))


class _StoreEntry(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


class _Store(ctypes.Structure):
    _fields_ = (("count", c_uint32), ("entries", POINTER(_StoreEntry)))


@functools.cache
def _library() -> ctypes.CDLL:
    name = "libgssapi_krb5.dylib" if sys.platform == "darwin" else "libgssapi_krb5.so.2"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        raise HeteroError(
            f"Kerberos needs {name}, which is not installed. Install libgssapi-krb5-2 (Debian), "
            "krb5-libs (Red Hat) or krb5 (conda, Homebrew)."
        ) from None
    library.krb5_get_error_message.restype = c_void_p
    return library


def ticket_in(cache: str | None) -> Ticket:
    """Return the ticket in a cache. None means the process's default cache."""
    gss = _library()
    minor, lifetime, credential, name = c_uint32(), c_uint32(), c_void_p(), c_void_p()
    store = None
    if cache:
        store = byref(_Store(1, ctypes.pointer(_StoreEntry(b"ccache", os.fsencode(cache)))))

    def check(major: int) -> None:
        if major == _CREDENTIALS_EXPIRED:
            raise KerberosError("Ticket expired")
        if major:
            description = _Buffer()
            gss.gss_display_status(
                byref(c_uint32()),
                minor,
                _MECHANISM_CODE,
                None,
                byref(c_uint32()),
                byref(description),
            )
            raise KerberosError(_take_text(description))

    with ExitStack() as cleanup:
        cleanup.callback(gss.gss_release_cred, byref(c_uint32()), byref(credential))
        cleanup.callback(gss.gss_release_name, byref(c_uint32()), byref(name))
        # With every mechanism allowed, SPNEGO's vague error would replace that of Kerberos.
        kerberos = c_void_p.in_dll(gss, "gss_mech_set_krb5")
        wanted = (None, 0, kerberos, _INITIATE, store)
        check(gss.gss_acquire_cred_from(byref(minor), *wanted, byref(credential), None, None))
        check(
            gss.gss_inquire_cred(byref(minor), credential, byref(name), byref(lifetime), None, None)
        )
        text = _Buffer()
        check(gss.gss_display_name(byref(minor), name, byref(text), None))
        return Ticket(_take_text(text), lifetime.value)


def _take_text(buffer: _Buffer) -> str:
    text = ctypes.string_at(buffer.value, buffer.length) if buffer.value else b""
    _library().gss_release_buffer(byref(c_uint32()), byref(buffer))
    return text.decode(errors="replace").rstrip("\0")


def try_keytab(keytab: str, principal: str) -> None:
    """Check a keytab by requesting a ticket from the KDC, which is then discarded."""
    krb5 = _library()
    context, table, client = c_void_p(), c_void_p(), c_void_p()
    creds = ctypes.create_string_buffer(_CREDS_SIZE)

    def check(code: int) -> None:
        if code:
            message = c_void_p(krb5.krb5_get_error_message(context, c_int(code)))
            description = ctypes.string_at(message).decode(errors="replace")
            krb5.krb5_free_error_message(context, message)
            raise KerberosError(description)

    with ExitStack() as cleanup:
        check(krb5.krb5_init_context(byref(context)))
        cleanup.callback(krb5.krb5_free_context, context)
        check(krb5.krb5_parse_name(context, principal.encode(), byref(client)))
        cleanup.callback(krb5.krb5_free_principal, context, client)
        check(krb5.krb5_kt_resolve(context, os.fsencode(keytab), byref(table)))
        cleanup.callback(krb5.krb5_kt_close, context, table)
        check(krb5.krb5_get_init_creds_keytab(context, creds, client, table, 0, None, None))
        krb5.krb5_free_cred_contents(context, creds)


def principals_in(keytab: bytes) -> list[str]:
    """List the principals of a keytab in MIT's format. Anything else is a ValueError."""
    stream = io.BytesIO(keytab)
    if stream.read(2) != _KEYTAB_MAGIC:
        raise ValueError("it is not a keytab")
    names = []
    try:
        while (header := stream.read(4)) and (size := struct.unpack(">i", header)[0]):
            entry = _read_exactly(stream, abs(size))
            # A negative size marks the hole that a deleted entry left.
            if size > 0:
                names.append(_principal(io.BytesIO(entry)))
    except (struct.error, UnicodeDecodeError):
        raise ValueError("it is cut short or damaged") from None
    if not names:
        raise ValueError("it holds no keys")
    return list(dict.fromkeys(names))


def _principal(entry: io.BytesIO) -> str:
    realm, *parts = (
        _read_exactly(entry, _read_count(entry)).decode() for _ in range(_read_count(entry) + 1)
    )
    return f"{'/'.join(parts)}@{realm}"


def _read_count(stream: io.BytesIO) -> int:
    return int(struct.unpack(">H", stream.read(2))[0])


def _read_exactly(stream: io.BytesIO, size: int) -> bytes:
    return bytes(struct.unpack(f"{size}s", stream.read(size))[0])


def choose_principal(
    held: Sequence[str], principal: str | None, user: str | None, source: str
) -> str:
    """Return the only principal in `held` that matches `principal` and `user`.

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
