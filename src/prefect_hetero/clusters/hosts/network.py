"""TLS, and the checks that keep a host's ports from being exposed without it."""

import ipaddress
import socket
import ssl
from pathlib import Path

import dask
from distributed import Security
from distributed.utils import get_ip_interface

from prefect_hetero.errors import HeteroError


def load_tls(ca: str | None, cert: str | None, key: str | None, role: str) -> Security | None:
    """Return one identity for all that this host runs: from these files, or Dask's settings."""
    if not (ca or cert or key):
        names = ("ca-file", f"{role}.cert", f"{role}.key")
        ca, cert, key = (dask.config.get(f"distributed.comm.tls.{name}") for name in names)
        if not (ca and cert):
            return None
    if not (ca and cert):
        raise HeteroError("TLS needs both the authority's file and a certificate's file.")
    # Dask takes text with a line break for the PEM itself.
    ca, cert, key = (each if not each or "\n" in each else _file(each) for each in (ca, cert, key))
    own = {
        f"tls_{who}_{what}": value
        for who in ("scheduler", "worker", "client")
        for what, value in (("cert", cert), ("key", key))
    }
    security = Security(require_encryption=True, tls_ca_file=ca, **own)
    try:
        security.get_connection_args("client")
    except (ssl.SSLError, PermissionError) as error:
        raise HeteroError(
            f"The TLS files cannot be used ({error}). They must be readable PEM files, and the "
            "key must be the certificate's own."
        ) from None
    return security


def _file(name: str) -> str:
    if not (path := Path(name).expanduser()).is_file():
        raise HeteroError(f"The TLS file {path} does not exist on {socket.gethostname()}.")
    return str(path.absolute())


def is_loopback(host: str) -> bool:
    """Say whether a host certainly means this machine alone. No name is looked up.

    >>> [is_loopback(host) for host in ("127.0.0.2", "localhost", "[::1]", "0.0.0.0", "", "head")]
    [True, True, True, False, False, False]
    """
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_own(host: str) -> bool:
    """Say whether a name or address is one of this machine's."""
    try:
        socket.create_server((host, 0)).close()
    except OSError:
        return False
    return True


def address_of(interface: str) -> str:
    try:
        return str(get_ip_interface(interface))
    except ValueError as error:
        raise HeteroError(f"The network interface cannot be used: {error}.") from None


def check_exposure(host: str, security: Security | None, insecure: bool, remedy: str) -> None:
    """Refuse to open a port to other machines without TLS, unless that is asked for."""
    if security is None and not insecure and not is_loopback(host):
        raise HeteroError(
            f"Using {host} would open Dask's ports to other machines without TLS, and a Dask port "
            f"runs any code that is sent to it. {remedy}"
        )
