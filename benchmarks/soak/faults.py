"""Causes a flow's faults, each at its moment, with real signals and real connections."""

import os
import select
import signal
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from distributed import Client

from benchmarks.soak.pipeline import DONE, Markers
from benchmarks.soak.plan import KILLS, STAGES, Fault, FlowPlan, Kind
from prefect_hetero.utils.waiting import wait_until


class ApiRelay:
    """The flows' route to the Prefect server. In an outage it drops and refuses connections."""

    def __init__(self, api: str) -> None:
        self._target, self._port = (urlsplit(api).hostname, urlsplit(api).port), 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}/api"

    def __enter__(self) -> Self:
        self._server = _Forwarder(self._target, self._port)
        self._port = self._server.server_address[1]
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def outage(self, seconds: float) -> None:
        self._server.close()
        time.sleep(seconds)
        self._server = _Forwarder(self._target, self._port)


class _Forwarder(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, target: Any, port: int) -> None:
        self._target, self._is_open = target, True
        super().__init__(("127.0.0.1", port), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, near: Any, _: Any) -> None:
        with suppress(OSError), socket.create_connection(self._target) as far:
            while self._is_open:
                for source in select.select([near, far], [], [], 0.1)[0]:
                    if not (self._is_open and (data := source.recv(2**16))):
                        return
                    (far if source is near else near).sendall(data)

    def close(self) -> None:
        self._is_open = False
        self.shutdown()
        self.server_close()


@dataclass(frozen=True)
class Hit:
    """A fault that came while the flow had tasks to finish.

    Attributes:
        stage: Where the flow really was, which may be later than planned.
        on_task: Whether the fault's worker ran the Prefect task of that stage.
    """

    fault: Fault
    stage: str
    on_task: bool

    def __str__(self) -> str:
        details = [self.fault.worker, self.fault.seconds and f"{self.fault.seconds:.1f} s"]
        details += [self.on_task and "runs the task", self.fault.in_a_row and "in a row"]
        listed = ", ".join(filter(None, details))
        return f"fault {self.fault.number}: {self.fault.kind} in {self.stage} ({listed})"


@dataclass
class Injector:
    """Causes faults on a local cluster, whose nannies replace the workers that are killed."""

    client: Client
    relay: ApiRelay
    flow_pid: int
    _pids: dict[str, int] = field(default_factory=dict)
    _addresses: dict[str, str] = field(default_factory=dict)

    def run(
        self,
        plan: FlowPlan,
        markers: Markers,
        stage_seconds: Mapping[str, float],
        has_ended: Callable[[], bool],
    ) -> Iterator[Hit]:
        """Yield each fault once it is over. Those due after the flow's last task are left out."""

        def is_over() -> bool:
            return has_ended() or markers.current() == DONE

        def is_due(fault: Fault) -> bool:
            if fault.in_a_row:
                return time.time() >= last_ended + fault.moment
            began, later = markers.began(fault.stage), STAGES[STAGES.index(fault.stage) + 1 :]
            delay = fault.moment * stage_seconds[fault.stage]
            return bool(began) and (time.time() >= began + delay or markers.current() in later)

        last_ended = time.time()
        for fault in plan.faults:
            wait_until(lambda f=fault: is_over() or is_due(f), interval=0.01)
            if fault.worker:
                wait_until(lambda f=fault: is_over() or self.pid_of(f.worker))
            if is_over():
                return
            on_task = bool(fault.worker) and markers.runs_task(self._pids[fault.worker])
            hit = Hit(fault, str(markers.current()), on_task)
            self._cause(fault)
            last_ended = time.time()
            if hit.stage != DONE:
                yield hit

    def pid_of(self, name: str) -> int | None:
        """Return a worker's process id, or None until a killed one has been replaced."""
        if name not in self._pids and (address := self._new_address(name)):
            self._addresses[name] = address
            self._pids[name] = self.client.run(os.getpid, workers=[address])[address]
        return self._pids.get(name)

    def _new_address(self, name: str) -> str | None:
        workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        named = {at for at, worker in workers.items() if worker["name"] == name}
        return next(iter(named - {self._addresses.get(name)}), None)

    def _cause(self, fault: Fault) -> None:
        if fault.kind in KILLS:
            os.kill(self._pids.pop(fault.worker), signal.SIGKILL)
        elif fault.kind is Kind.BUSY_SCHEDULER:
            # A plain function runs in the scheduler's event loop, and so blocks it.
            self.client.run_on_scheduler(lambda: time.sleep(fault.seconds))
        elif fault.kind is Kind.API_OUTAGE:
            self.relay.outage(fault.seconds)
        else:
            pid = self._pids[fault.worker] if fault.worker else self.flow_pid
            os.kill(pid, signal.SIGSTOP)
            try:
                time.sleep(fault.seconds)
            finally:
                os.kill(pid, signal.SIGCONT)
