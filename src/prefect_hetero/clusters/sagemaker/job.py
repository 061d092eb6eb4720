"""What one host knows of the job that it is part of."""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distributed import Security

from prefect_hetero.clusters.base import Target
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.network import is_own
from prefect_hetero.clusters.hosts.sagemaker import SageMakerCluster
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

# The cluster whose scheduler this process runs, for as long as it does.
_running: list[Target] = []


@dataclass(frozen=True)
class Job:
    """The hosts that run one script, of which the first leads.

    Attributes:
        channels: For each input channel's folder, whether it is sharded.
        failure_file: Where SageMaker looks for the reason of a failure.
    """

    hosts: list[str]
    current: str
    interface: str | None = None
    model_dir: str | None = None
    failure_file: Path | None = None
    channels: dict[str, bool] = field(default_factory=dict)


def find_job(block: SageMakerCluster) -> Job:
    """Take the hosts from the Block, or else from SageMaker's files."""
    if block.hosts:
        own = block.current_host or _find_self(block.hosts)
        return Job(block.hosts, own, block.interface, block.model_dir)
    root = Path(block.root)
    config = Path(os.environ.get("SM_INPUT_CONFIG_DIR", root / "input" / "config"))
    resources = _read(config / "resourceconfig.json")
    hosts, current = resources.get("hosts"), resources.get("current_host")
    if not isinstance(hosts, list) or current not in hosts:
        raise HeteroError(
            f"{config / 'resourceconfig.json'} must list `hosts`, with `current_host` among them."
        )
    inputs = config / "inputdataconfig.json"
    channels = {}
    for name, channel in (_read(inputs) if inputs.exists() else {}).items():
        if channel.get("TrainingInputMode") == "Pipe":
            raise HeteroError(
                f"The channel {name!r} is in Pipe mode, which cannot be read as files. Use File "
                "or FastFile mode."
            )
        folder = os.environ.get(f"SM_CHANNEL_{name.upper()}", root / "input" / "data" / name)
        channels[os.path.abspath(folder)] = channel.get("S3DistributionType") == "ShardedByS3Key"
    return Job(
        hosts,
        str(current),
        block.interface or resources.get("network_interface_name"),
        block.model_dir or os.environ.get("SM_MODEL_DIR", str(root / "model")),
        Path(os.environ.get("SM_OUTPUT_DIR", root / "output")) / "failure",
        channels,
    )


def _find_self(hosts: list[str]) -> str:
    name = socket.gethostname()
    own = [host for host in hosts if host in (name, name.partition(".")[0])]
    own = own or list(filter(is_own, hosts))
    if len(own) != 1:
        raise HeteroError(
            f"This machine ({name}) must be just one of the hosts {', '.join(hosts)}, but is "
            f"{' and '.join(own) or 'none of them'}. Say which with current_host."
        )
    return own[0]


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except FileNotFoundError:
        raise HeteroError(
            f"{path} does not exist, so this is no SageMaker job. Elsewhere, give the cluster's "
            "Block its `hosts`."
        ) from None
    except (ValueError, TypeError) as error:
        raise HeteroError(f"{path} must hold a JSON object, but: {error}.") from None


@contextmanager
def lead_hosts(block: SageMakerCluster, job: Job, preload: Sequence[str]) -> Iterator[None]:
    """Run the scheduler and wait for every host. Leaving tells them how the flow ended."""
    security = _security(block, job)
    host = _own_address(job, block.wait_seconds)
    with ExitStack() as stack:
        bare = as_local(block, cpu_workers=0, gpu_workers=0, require_gpu=False)
        head = stack.enter_context(lead(bare, host, block.port, security))
        line = stack.enter_context(Line(head.cluster.scheduler_address, security))
        outcome = {"failure": ""}
        try:
            target = _assemble(block, job, line, host, security, preload, stack)
            _running.append(target)
            stack.callback(_running.remove, target)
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


def running_cluster() -> Target:
    """Return the cluster that `run_on_hosts` has started from this process."""
    if not _running:
        raise HeteroError(
            "On a SageMakerCluster only the first host runs the flow, and the others serve "
            "it. Have every host call `run_on_hosts(cluster, flow, ...)` in the flow's place."
        )
    return replace(_running[0], client_options=dict(_running[0].client_options))


def follow(block: SageMakerCluster, job: Job, preload: Sequence[str]) -> None:
    """Serve the first host's flow until it ends. Raises unless it ended well."""
    security, first = _security(block, job), job.hosts[0]
    address = f"{'tls' if security else 'tcp'}://{first}:{block.port}"
    with ExitStack() as stack:
        line = stack.enter_context(Line(address, security))
        line.wait(block.wait_seconds, f"See the log of {first}, or raise wait_seconds.")
        try:
            own = network.address_of(job.interface) if job.interface else None
            settings = without_stand_in(as_local(block))
            member = stack.enter_context(
                join(settings, address, job.current, own, security, preload)
            )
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
    preload: Sequence[str],
    stack: ExitStack,
) -> Target:
    deadline = time.monotonic() + block.wait_seconds
    settings = without_stand_in(as_local(block))
    member = stack.enter_context(join(settings, line.address, job.current, host, security, preload))
    counts, warnings = Counter(member.counts), list(member.warnings)
    for report in _reports(line, job.hosts[1:], deadline, block.wait_seconds):
        counts.update(report["counts"])
        warnings += report["warnings"]
    if block.gpu_workers is None and not counts["gpu"]:
        # No host has a card. This starts a stand-in, or refuses to.
        stand_in = as_local(block, cpu_workers=0)
        member = stack.enter_context(
            join(stand_in, line.address, job.current, host, security, preload)
        )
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
