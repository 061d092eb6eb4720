"""Tells when anybody last wanted a cluster, so that one whose flow was killed can end.

Dask's own idle timeout would also end a cluster whose flow is alive, but busy with something else.
"""

import time

from distributed import Scheduler
from tornado.httpserver import HTTPServer
from tornado.web import Application, RequestHandler

from prefect_hetero.clusters.adaptive.sizer import Sizer

# A client whose machine has lost power may seem connected for hours.
_SILENCE_SECONDS = 180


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
