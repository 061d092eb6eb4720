"""`prefect-hetero worker`."""

import argparse
import json
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from distributed import Security
from distributed.comm.addressing import parse_address, parse_host_port

from prefect_hetero.cli import hosting
from prefect_hetero.clusters.base import is_block_name, load_cluster
from prefect_hetero.clusters.existing import ExistingCluster
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.serving import join, without_stand_in
from prefect_hetero.clusters.rpc import Line
from prefect_hetero.errors import HeteroError
from prefect_hetero.preload import worker_preload

_POLL_SECONDS = 0.25


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.address) == bool(arguments.scheduler_file):
        raise HeteroError("Give either the scheduler's ADDRESS or --scheduler-file, and not both.")
    address, file, files = arguments.address, arguments.scheduler_file, hosting.tls_files(arguments)
    if is_block_name(address):
        known = _existing(address)
        address, file = known.address, known.scheduler_file
        if not any(files):
            files = (known.tls_ca_file, known.tls_cert_file, known.tls_key_file)
    elif address and address.endswith(".json"):
        address, file = None, address
    security = None if arguments.insecure else network.load_tls(*files, "worker")
    host, block = hosting.host_of(arguments), without_stand_in(hosting.settings_of(arguments))
    if block.cpu_workers == 0 and block.gpu_workers == 0:
        raise HeteroError("This machine has no GPU, and --cpu-workers is 0: nothing would join.")
    if host:
        network.check_exposure(host, security, arguments.insecure, hosting.REMEDY)

    address = _find(address, file, security, arguments.insecure, block.wait_seconds)
    # Batch systems may start several of these on one machine.
    name = arguments.name or f"{socket.gethostname().partition('.')[0]}-{uuid.uuid4().hex[:4]}"
    with join(block, address, name, host, security, worker_preload()) as member:
        stop = hosting.stop_signal()
        hosting.say(
            *(f"Warning: {warning}" for warning in member.warnings),
            f"Joined {address} with {hosting.show_counts(member.counts)}. Ctrl-C leaves.",
        )
        while not stop.wait(_POLL_SECONDS):
            if not member.is_running():
                return hosting.say("The scheduler has gone, or has retired these workers.")


def _existing(name: str) -> ExistingCluster:
    block = load_cluster(name)
    if not isinstance(block, ExistingCluster):
        raise HeteroError(
            f"ADDRESS may name a Block that holds one, as 'hetero-existing-cluster/NAME' does, but "
            f"{name!r} is a {type(block).__name__}. Give the workers' settings as --block."
        )
    return block


def _find(
    given: str | None, file: str | None, security: Security | None, insecure: bool, seconds: float
) -> str:
    """Wait for the scheduler. Its file is read each time, as an earlier job may have left it."""
    deadline = time.monotonic() + seconds
    while True:
        address, reason = given, f"The scheduler file {file} is missing or holds no address"
        if file:
            with suppress(OSError, ValueError, KeyError, TypeError):
                address = json.loads(Path(file).expanduser().read_text())["address"]
        if address:
            with Line(_checked(address, security, insecure), security) as line:
                if not (silence := line.silence()):
                    return line.address
            reason = f"No Dask scheduler answers at {address} ({silence})"
        if time.monotonic() >= deadline:
            raise HeteroError(
                f"{reason}, after {seconds:g} s. Check that `prefect-hetero cluster up` is "
                "running, and any TLS files, or raise --wait."
            )
        time.sleep(_POLL_SECONDS)


def _checked(address: str, security: Security | None, insecure: bool) -> str:
    address = address if "://" in address else f"{'tls' if security else 'tcp'}://{address}"
    scheme, place = parse_address(address)
    try:
        host, _ = parse_host_port(place)
    except ValueError:
        raise HeteroError(f"ADDRESS must be like tls://head:8786, but is {address!r}.") from None
    if scheme == "tls" and not security:
        raise HeteroError(f"{address} needs TLS. Give --tls-ca-file and --tls-cert-file.")
    if scheme != "tls" and security:
        raise HeteroError(f"With TLS files, the address must begin with tls://: {address}")
    network.check_exposure(host, security, insecure, hosting.REMEDY)
    return address
