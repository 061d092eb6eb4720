"""What `cluster up` and `worker` share."""

import argparse
import json
import signal
import sys
import threading
from typing import Any

from pydantic import ValidationError

from prefect_hetero.clusters.base import load_cluster
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.errors import HeteroError

REMEDY = "Give --tls-ca-file and --tls-cert-file, or --insecure if the network can be trusted."


def local_block(arguments: argparse.Namespace) -> LocalMixedCluster:
    """Return the Block's settings, overridden by those of the command line."""
    fields: dict[str, Any] = {}
    if arguments.block:
        block = load_cluster(arguments.block)
        if not isinstance(block, LocalMixedCluster):
            raise HeteroError(
                f"--block must describe this machine's workers, as 'hetero-local-cluster/NAME' "
                f"does, but {arguments.block!r} is a {type(block).__name__}."
            )
        fields = {name: getattr(block, name) for name in LocalMixedCluster.model_fields}
    try:
        fields |= dict(json.loads(arguments.settings))
    except (ValueError, TypeError):
        raise HeteroError('--settings needs a JSON object, as in {"cpu_threads": 2}.') from None
    for name in ("cpu_workers", "gpu_workers", "wait_seconds"):
        if (value := getattr(arguments, name, None)) is not None:
            fields[name] = value
    try:
        return LocalMixedCluster(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"][:1])
        raise HeteroError(where + first["msg"].removeprefix("Value error, ")) from None


def host_of(arguments: argparse.Namespace) -> str | None:
    host: str | None = arguments.host
    return network.address_of(arguments.interface) if arguments.interface else host


def tls_files(arguments: argparse.Namespace) -> tuple[str | None, str | None, str | None]:
    files = (arguments.tls_ca_file, arguments.tls_cert_file, arguments.tls_key_file)
    if arguments.insecure and any(files):
        raise HeteroError("--insecure and the TLS files exclude each other. Leave one out.")
    return files


def stop_signal() -> threading.Event:
    """Return an event that is set when the process is asked to end."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def print_status(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def show_counts(counts: dict[str, int]) -> str:
    return " and ".join(f"{n} {pool.upper()} worker{'s' * (n != 1)}" for pool, n in counts.items())
