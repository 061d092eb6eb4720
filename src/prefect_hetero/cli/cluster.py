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
from tornado.httpserver import HTTPServer
from tornado.web import Application, RequestHandler

from prefect_hetero.cli import hosting
from prefect_hetero.clusters.adaptive.plugin import Sizer, install
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.serving import lead, without_stand_in
from prefect_hetero.errors import HeteroError
from prefect_hetero.preload import worker_preload

_POLL_SECONDS = 0.5
_DISMISSAL_SECONDS = 5
# A client whose machine has lost power may seem connected for hours.
_SILENCE_SECONDS = 180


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
        target = stack.enter_context(lead(block, host, arguments.port, security, worker_preload()))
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


class Attendance:
    """Its methods run on the scheduler's event loop.

    Args:
        sizer: The scaling plugin, if its steps come from the process of a flow that owns the
            cluster. They count as attendance, as that flow connects only once workers have joined.
    """

    def __init__(self, scheduler: Scheduler, sizer: Sizer | None) -> None:
        self._scheduler, self._sizer = scheduler, sizer
        self._last = time.monotonic()

    async def absence(self) -> float:
        """Return for how many seconds no flow has been there. Ask at least every few seconds."""
        if any(
            name in self._scheduler.client_comms
            and not name.startswith("Client-worker-")
            and time.time() - client.last_seen < _SILENCE_SECONDS
            for name, client in self._scheduler.clients.items()
        ):
            self._last = time.monotonic()
        return time.monotonic() - max(self._last, self._sizer.last_step if self._sizer else 0)

    async def publish(self, host: str, port: int) -> HTTPServer:
        """Answer Kubernetes' probes, and the question by which the Dask operator ends a cluster.

        Dask's own HTTP API could answer too, but lets anybody retire workers.
        """
        absence = self.absence

        class Status(RequestHandler):
            async def get(self) -> None:
                self.write({"idle_since": time.time() - await absence()})

        routes = Application([("/health|/api/v1/check_idle", Status)], log_function=lambda _: None)
        return routes.listen(port, host)
