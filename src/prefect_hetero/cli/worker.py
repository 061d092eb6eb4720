"""`prefect-hetero worker`."""

import argparse
import socket
import uuid

from distributed import Security
from distributed.comm.addressing import parse_address, parse_host_port

from prefect_hetero.cli import hosting
from prefect_hetero.clusters.base import is_block_name, load_cluster
from prefect_hetero.clusters.existing import ExistingCluster, read_scheduler_file
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.serving import join_cluster, without_cpu_fallback
from prefect_hetero.clusters.rpc import SchedulerRPC
from prefect_hetero.errors import HeteroError
from prefect_hetero.preload import worker_preload
from prefect_hetero.utils.waiting import wait_until

_POLL_SECONDS = 0.25


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.address) == bool(arguments.scheduler_file):
        raise HeteroError("Give either the scheduler's ADDRESS or --scheduler-file, and not both.")
    address, file, files = arguments.address, arguments.scheduler_file, hosting.tls_files(arguments)
    if is_block_name(address):
        known = _load_existing_cluster(address)
        address, file = known.address, known.scheduler_file
        if not any(files):
            files = (known.tls_ca_file, known.tls_cert_file, known.tls_key_file)
    elif address and address.endswith(".json"):
        address, file = None, address
    security = None if arguments.insecure else network.load_tls(*files, "worker")
    host, block = hosting.host_of(arguments), without_cpu_fallback(hosting.local_block(arguments))
    if block.cpu_workers == 0 and block.gpu_workers == 0:
        raise HeteroError("This machine has no GPU, and --cpu-workers is 0: nothing would join.")
    if host:
        network.check_exposure(host, security, arguments.insecure, hosting.REMEDY)

    address = _wait_for_scheduler(address, file, security, arguments.insecure, block.wait_seconds)
    # Batch systems may start several of these on one machine.
    name = arguments.name or f"{socket.gethostname().partition('.')[0]}-{uuid.uuid4().hex[:4]}"
    with join_cluster(block, address, name, host, security, worker_preload()) as joined:
        stop = hosting.stop_signal()
        hosting.print_status(
            *(f"Warning: {warning}" for warning in joined.warnings),
            f"Joined {address} with {hosting.show_counts(joined.counts)}. Ctrl-C leaves.",
        )
        while not stop.wait(_POLL_SECONDS):
            if not joined.is_running():
                return hosting.print_status("The scheduler has gone, or has retired these workers.")


def _load_existing_cluster(name: str) -> ExistingCluster:
    block = load_cluster(name)
    if not isinstance(block, ExistingCluster):
        raise HeteroError(
            f"ADDRESS may name a Block that holds one, as 'hetero-existing-cluster/NAME' does, but "
            f"{name!r} is a {type(block).__name__}. Give the workers' settings as --block."
        )
    return block


def _wait_for_scheduler(
    given: str | None, file: str | None, security: Security | None, insecure: bool, seconds: float
) -> str:
    """Return its address. The file is read on every try, as it may be left from an earlier job."""
    reason = ""

    def find() -> str | None:
        nonlocal reason
        reason = f"The scheduler file {file} is missing or holds no address"
        if address := (file and read_scheduler_file(file)) or given:
            with SchedulerRPC(_checked_address(address, security, insecure), security) as scheduler:
                if not (error := scheduler.connection_error()):
                    return scheduler.address
            reason = f"No Dask scheduler answers at {address} ({error})"
        return None

    if found := wait_until(find, seconds, interval=_POLL_SECONDS):
        return found
    raise HeteroError(
        f"{reason}, after {seconds:g} s. Check that `prefect-hetero cluster up` is running, and "
        "any TLS files, or raise --wait."
    )


def _checked_address(address: str, security: Security | None, insecure: bool) -> str:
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
