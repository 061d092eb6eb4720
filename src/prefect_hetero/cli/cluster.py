"""`prefect-hetero cluster up`."""

import argparse
import asyncio
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed import Scheduler
from distributed.core import Status

from prefect_hetero.cli import hosting
from prefect_hetero.clusters.adaptive.sizer import install
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.attendance import Attendance
from prefect_hetero.clusters.hosts.serving import lead, without_stand_in
from prefect_hetero.errors import HeteroError

_POLL_SECONDS = 0.5
_DISMISSAL_SECONDS = 5


def run(arguments: argparse.Namespace) -> None:
    host = hosting.host_of(arguments) or "127.0.0.1"
    files = hosting.tls_files(arguments)
    security = None if arguments.insecure else network.load_tls(*files, "scheduler")
    network.check_exposure(host, security, arguments.insecure, hosting.REMEDY)
    block = hosting.settings_of(arguments)
    if arguments.no_workers:
        counts = ("cpu_workers", "gpu_workers", "max_cpu_workers", "max_gpu_workers")
        block = block.model_copy(update=dict.fromkeys(counts, 0) | {"require_gpu": False})
    elif not network.is_loopback(host):
        block = without_stand_in(block)
    if arguments.scheduler_file and not os.access(Path(arguments.scheduler_file).parent, os.W_OK):
        raise HeteroError(f"The folder of {arguments.scheduler_file} cannot be written to.")

    with ExitStack() as stack:
        target = stack.enter_context(lead(block, host, arguments.port, security))
        stop, cluster = hosting.stop_signal(), target.cluster
        sizer = cluster.sync(install, cluster.scheduler) if arguments.no_workers else None
        attendance = Attendance(cluster.scheduler, sizer)
        if arguments.status_port:
            cluster.sync(attendance.publish, host, arguments.status_port)
        if arguments.scheduler_file:
            stack.enter_context(_written(Path(arguments.scheduler_file), cluster.scheduler_address))
        hosting.say(
            *(f"Warning: {warning}" for warning in target.warnings),
            f"The cluster is up, with {hosting.show_counts(target.expect)}. Ctrl-C stops it.",
            f"Its dashboard is at http://127.0.0.1:{cluster.scheduler.http_server.port}",
        )
        print(cluster.scheduler_address, flush=True)
        while not stop.wait(_POLL_SECONDS) and cluster.scheduler.status == Status.running:
            absence = cluster.sync(attendance.absence)
            if arguments.idle_timeout and absence > arguments.idle_timeout:
                hosting.say(f"No flow has been connected for {arguments.idle_timeout} s. Stopping.")
                break
        cluster.sync(_dismiss, cluster.scheduler)


async def _dismiss(scheduler: Scheduler) -> None:
    """Workers that outlive their scheduler fill their logs with attempts to reach it."""
    for address in list(scheduler.workers):
        scheduler.close_worker(address)
    deadline = time.monotonic() + _DISMISSAL_SECONDS
    while scheduler.workers and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


@contextmanager
def _written(path: Path, address: str) -> Iterator[None]:
    """Dask's own file appears before the workers, can be seen half written, and may stay behind."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps({"type": "Scheduler", "address": address}))
    draft.replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
