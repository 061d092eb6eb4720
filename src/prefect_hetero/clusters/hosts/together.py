"""How the hosts of a job meet and part. They leave word for each other on the scheduler.

Each host says which workers it has started, and in the end the first gives the outcome, which the
others acknowledge.
"""

import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Security

from prefect_hetero.clusters.base import Target
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.job import Job
from prefect_hetero.clusters.hosts.sagemaker import SageMakerCluster, led
from prefect_hetero.clusters.hosts.serving import as_local, join, lead, without_stand_in
from prefect_hetero.clusters.rpc import Line
from prefect_hetero.errors import HeteroError

_BOARD = "prefect-hetero-hosts"
_POLL_SECONDS = 0.25
_PARTING_SECONDS = 30
_REMEDY = (
    "Give the cluster's Block tls_ca_file and tls_cert_file, or set insecure=True if only these "
    "hosts can reach each other."
)


@contextmanager
def lead_hosts(block: SageMakerCluster, job: Job) -> Iterator[None]:
    """Run the scheduler and wait for every host. Leaving tells them how the flow ended."""
    security = _security(block, job)
    host = _own_address(job, block.wait_seconds)
    with ExitStack() as stack:
        bare = as_local(block, cpu_workers=0, gpu_workers=0, require_gpu=False)
        head = stack.enter_context(lead(bare, host, block.port, security))
        line = stack.enter_context(Line(head.cluster.scheduler_address, security))
        outcome = {"failure": ""}
        try:
            target = _assemble(block, job, line, host, security, stack)
            led.append(target)
            stack.callback(led.remove, target)
            yield
        except BaseException as error:
            # Only its kind: the text of a flow's error may hold what other hosts must not log.
            text = str(error) if isinstance(error, HeteroError) else type(error).__name__
            outcome = {"failure": text or "It failed."}
            raise
        finally:
            with suppress(OSError):
                _post(line, "outcome", outcome)
                _poll(lambda: _have_left(line), _PARTING_SECONDS)


def follow(block: SageMakerCluster, job: Job) -> None:
    """Serve the first host's flow until it ends. Raises unless it ended well."""
    security, first = _security(block, job), job.hosts[0]
    address = f"{'tls' if security else 'tcp'}://{first}:{block.port}"
    with ExitStack() as stack:
        line = stack.enter_context(Line(address, security))
        line.wait(block.wait_seconds, f"See the log of {first}, or raise wait_seconds.")
        try:
            own = network.address_of(job.interface) if job.interface else None
            settings = without_stand_in(as_local(block))
            member = stack.enter_context(join(settings, address, job.current, own, security))
        except Exception as error:
            with suppress(OSError):
                _post(line, "hosts", job.current, {"failure": str(error) or repr(error)})
            raise
        _post(line, "hosts", job.current, {"counts": member.counts, "warnings": member.warnings})
        while True:
            was_running = member.is_running()
            with suppress(OSError):
                if outcome := _read(line, "outcome"):
                    break
            if not was_running:
                raise HeteroError(
                    f"The workers of {job.current} lost the scheduler on {first} before the flow "
                    "had ended. See that host's log."
                )
            time.sleep(_POLL_SECONDS)
        with suppress(OSError):
            _post(line, "left", job.current, True)
    if outcome["failure"]:
        raise HeteroError(f"The flow on {first} failed. {outcome['failure']}")


def _assemble(
    block: SageMakerCluster,
    job: Job,
    line: Line,
    host: str,
    security: Security | None,
    stack: ExitStack,
) -> Target:
    deadline = time.monotonic() + block.wait_seconds
    settings = without_stand_in(as_local(block))
    member = stack.enter_context(join(settings, line.address, job.current, host, security))
    counts, warnings = Counter(member.counts), list(member.warnings)
    for report in _reports(line, job.hosts[1:], deadline, block.wait_seconds):
        counts.update(report["counts"])
        warnings += report["warnings"]
    if block.gpu_workers is None and not counts["gpu"]:
        # No host has a card. This starts a stand-in, or refuses to.
        stand_in = as_local(block, cpu_workers=0)
        member = stack.enter_context(join(stand_in, line.address, job.current, host, security))
        counts.update(member.counts)
        warnings += member.warnings
    return Target(
        line.address,
        client_options={"security": security} if security else {},
        expect=dict(counts),
        fixed=True,
        rmm_applied=True,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _reports(line: Line, hosts: list[str], deadline: float, seconds: float) -> list[Any]:
    while True:
        reports = _read(line, "hosts")
        for host, report in reports.items():
            if "failure" in report:
                raise HeteroError(f"The host {host} could not join. {report['failure']}")
        if not (missing := [host for host in hosts if host not in reports]):
            return list(reports.values())
        if time.monotonic() >= deadline:
            raise HeteroError(
                f"{', '.join(missing)} did not join within {seconds:g} s. See the log there, or "
                "raise wait_seconds."
            )
        time.sleep(_POLL_SECONDS)


def _security(block: SageMakerCluster, job: Job) -> Security | None:
    files = (block.tls_ca_file, block.tls_cert_file, block.tls_key_file)
    role = "scheduler" if job.current == job.hosts[0] else "worker"
    security = None if block.insecure else network.load_tls(*files, role)
    if len(job.hosts) > 1:
        network.check_exposure(job.hosts[0], security, block.insecure, _REMEDY)
        if job.interface:
            own = network.address_of(job.interface)
            network.check_exposure(own, security, block.insecure, _REMEDY)
    return security


def _own_address(job: Job, seconds: float) -> str:
    if len(job.hosts) == 1:
        return "127.0.0.1"
    if job.interface:
        return network.address_of(job.interface)

    def look_up() -> str | None:
        # A job's names may become known only a while after its hosts start.
        with suppress(socket.gaierror):
            return socket.gethostbyname(job.current)
        return None

    address: str | None = _poll(look_up, seconds)
    if not address or (network.is_loopback(address) and not network.is_loopback(job.current)):
        raise HeteroError(
            f"The other hosts must reach {job.current}, but here that name means "
            f"{address or 'nothing'}. List the hosts by address, or set the Block's `interface`."
        )
    return address


def _have_left(line: Line) -> bool:
    serving = {host for host, report in _read(line, "hosts").items() if "counts" in report}
    return serving <= _read(line, "left").keys()


def _post(line: Line, *path_and_value: Any) -> None:
    *path, value = path_and_value
    line.call("set_metadata", keys=[_BOARD, *path], value=value)


def _read(line: Line, name: str) -> dict[str, Any]:
    return dict(line.call("get_metadata", keys=[_BOARD, name], default={}))


def _poll(look: Callable[[], Any], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found
