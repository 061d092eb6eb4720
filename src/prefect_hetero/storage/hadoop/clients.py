"""The hdfs-native clients of this process, cached by `ClientSpec`."""

import ctypes
import os
import threading
import time
from dataclasses import dataclass

from hdfs_native import Client

from prefect_hetero.storage.hadoop.logins import Login
from prefect_hetero.storage.hadoop.routes import AUTHENTICATION, Route

# Each client has threads of its own, and a long-lived worker may see many identities.
_MAX_CLIENTS = 16
# hdfs-native keeps idle DataNode sockets for 3 s, in one pool for the whole process.
_POOL_SECONDS = 3.2


@dataclass(frozen=True)
class ClientSpec:
    """The settings of an hdfs-native client, and its key in the cache.

    Attributes:
        login: None on an HDFS without Kerberos, where `user` is the identity.
        first: Which of a name service's NameNodes to try first.
        native_retries: Whether hdfs-native itself retries during an outage. Only it can retry a
            mutation safely, but it is then slow to report any error.
    """

    route: Route
    login: Login | None
    user: str | None
    timeout: float
    first: int
    native_retries: bool


def client_conf(spec: ClientSpec) -> dict[str, str]:
    """Return the Hadoop settings for a client."""
    namenodes = max(len(spec.route.namenodes), 2)
    pause_ms = 500 if spec.native_retries else 20
    attempts = namenodes + (int(spec.timeout * 1000 / pause_ms) if spec.native_retries else 0)
    # Short enough to leave time for another replica when a DataNode does not answer.
    conf = {"dfs.client.socket-timeout": str(max(int(spec.timeout * 1000 / 3), 1000))}
    if spec.login:
        # Secure DataNodes require SASL, except on privileged ports, where this is ignored.
        conf["dfs.data.transfer.protection"] = "authentication"
    return {
        **conf,
        **spec.route.starting_at(spec.first),
        AUTHENTICATION: "kerberos" if spec.login else "simple",
        "dfs.client.failover.max.attempts": str(attempts),
        "dfs.client.failover.sleep.base.millis": str(pause_ms),
        "dfs.client.failover.sleep.max.millis": str(pause_ms),
    }


def new_client(spec: ClientSpec) -> Client:
    """Make a client. It connects at its first call."""
    login = spec.login or Login()
    return Client(
        spec.route.url,
        client_conf(spec),
        # The route already holds the settings from Hadoop's configuration files.
        config_dir=os.devnull,
        kerberos_principal=login.principal if login.keytab or login.cache else None,
        kerberos_keytab=login.keytab,
        kerberos_cache=login.cache,
    )


_clients: dict[ClientSpec, Client] = {}
_lock = threading.Lock()
_inherited_until = 0.0


def shared_client(spec: ClientSpec) -> Client:
    with _lock:
        client = _clients.pop(spec, None) or new_client(spec)
        _clients[spec] = client
        if len(_clients) > _MAX_CLIENTS:
            del _clients[next(iter(_clients))]
        return client


def drop_client(spec: ClientSpec) -> None:
    with _lock:
        _clients.pop(spec, None)


def never_free(inherited: object) -> None:
    """Leak a native object from before a fork. Freeing it would wait for the parent's threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def wait_for_inherited_sockets() -> None:
    """After a fork, wait until the pooled sockets expire.

    On a socket that both processes use, each could receive the other's data.
    """
    if (left := _inherited_until - time.monotonic()) > 0:
        time.sleep(left)


def _after_fork() -> None:
    global _clients, _inherited_until, _lock
    if _clients:
        _inherited_until = time.monotonic() + _POOL_SECONDS
    never_free(_clients)
    _clients, _lock = {}, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
