"""`prefect-hetero cluster up`."""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from distributed import LocalCluster, Scheduler
from distributed.core import Status
from tornado.httpserver import HTTPServer
from tornado.web import Application, RequestHandler

from prefect_hetero.cli import hosting
from prefect_hetero.clusters.adaptive.plugin import AdaptivePlugin, install
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.serving import run_scheduler, without_cpu_fallback
from prefect_hetero.errors import HeteroError
from prefect_hetero.preload import worker_preload
from prefect_hetero.utils.waiting import async_wait_until

_POLL_SECONDS = 0.5
_CLOSE_SECONDS = 5
# A client whose machine has lost power may seem connected for hours.
_CLIENT_TIMEOUT = 180


def run(arguments: argparse.Namespace) -> None:
    host = hosting.host_of(arguments) or "127.0.0.1"
    files = hosting.tls_files(arguments)
    security = None if arguments.insecure else network.load_tls(*files, "scheduler")
    network.check_exposure(host, security, arguments.insecure, hosting.REMEDY)
    block = hosting.local_block(arguments)
    if arguments.no_workers:
        counts = ("cpu_workers", "gpu_workers", "max_cpu_workers", "max_gpu_workers")
        block = block.model_copy(update=dict.fromkeys(counts, 0) | {"require_gpu": False})
    elif not network.is_loopback(host):
        block = without_cpu_fallback(block)
    if arguments.scheduler_file and not os.access(Path(arguments.scheduler_file).parent, os.W_OK):
        raise HeteroError(f"The folder of {arguments.scheduler_file} cannot be written to.")

    with ExitStack() as stack:
        target = stack.enter_context(
            run_scheduler(block, host, arguments.port, security, worker_preload())
        )
        stop, cluster = hosting.stop_signal(), cast(LocalCluster, target.cluster)
        scheduler = cast(Scheduler, cluster.scheduler)
        adaptive = cluster.sync(install, scheduler) if arguments.no_workers else None
        monitor = IdleMonitor(scheduler, adaptive)
        if arguments.status_port:
            cluster.sync(monitor.serve_status, host, arguments.status_port)
        if arguments.scheduler_file:
            stack.enter_context(
                _scheduler_file(Path(arguments.scheduler_file), cluster.scheduler_address)
            )
        hosting.print_status(
            *(f"Warning: {warning}" for warning in target.warnings),
            f"The cluster is up, with {hosting.show_counts(target.expect)}. Ctrl-C stops it.",
            f"Its dashboard is at http://127.0.0.1:{cast(Any, scheduler.http_server).port}",
        )
        print(cluster.scheduler_address, flush=True)
        while not stop.wait(_POLL_SECONDS) and scheduler.status == Status.running:
            idle_seconds = cluster.sync(monitor.idle_seconds)
            if arguments.idle_timeout and idle_seconds > arguments.idle_timeout:
                hosting.print_status(
                    f"No flow has been connected for {arguments.idle_timeout} s. Stopping."
                )
                break
        cluster.sync(_close_workers, scheduler)


async def _close_workers(scheduler: Scheduler) -> None:
    """Workers that outlive their scheduler fill their logs with attempts to reach it."""
    for address in list(scheduler.workers):
        scheduler.close_worker(address)
    await async_wait_until(lambda: not scheduler.workers, _CLOSE_SECONDS, interval=0.05)


@contextmanager
def _scheduler_file(path: Path, address: str) -> Iterator[None]:
    """Dask's own file appears before the workers, can be seen half written, and may stay behind."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.write_text(json.dumps({"type": "Scheduler", "address": address}))
    temporary.replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


class IdleMonitor:
    """Measures how long no flow has used the cluster, so that it can stop if its flow was killed.

    Dask's own idle timeout would also stop a cluster whose flow is alive, but busy with something
    else. The methods run on the scheduler's event loop.

    Args:
        adaptive: The adaptive plugin, if its steps come from the process of a flow that owns the
            cluster. They count as use, because that flow connects only once workers have joined.
    """

    def __init__(self, scheduler: Scheduler, adaptive: AdaptivePlugin | None) -> None:
        self._scheduler, self._adaptive = scheduler, adaptive
        self._last_seen = time.monotonic()

    async def idle_seconds(self) -> float:
        """Return for how many seconds no flow has been seen. Call it at least every few seconds."""
        if any(
            name in self._scheduler.client_comms
            and not name.startswith("Client-worker-")
            and time.time() - client.last_seen < _CLIENT_TIMEOUT
            for name, client in self._scheduler.clients.items()
        ):
            self._last_seen = time.monotonic()
        return time.monotonic() - max(
            self._last_seen, self._adaptive.last_step if self._adaptive else 0
        )

    async def serve_status(self, host: str, port: int) -> HTTPServer:
        """Answer Kubernetes' probes, and the Dask operator's check for an idle cluster.

        Dask's own HTTP API could answer too, but lets anybody retire workers.
        """
        idle_seconds = self.idle_seconds

        class StatusHandler(RequestHandler):
            async def get(self) -> None:
                self.write({"idle_since": time.time() - await idle_seconds()})

        routes = Application(
            [("/health|/api/v1/check_idle", StatusHandler)], log_function=lambda _: None
        )
        return routes.listen(port, host)
