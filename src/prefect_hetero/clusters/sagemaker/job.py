"""Finds the hosts of a job, and makes a cluster of them.

The hosts communicate through the scheduler's metadata. Each reports which workers it has started.
When the flow ends, the first host stores the outcome, and the others acknowledge it.
"""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from distributed import LocalCluster, Security

from prefect_hetero.clusters.base import Target
from prefect_hetero.clusters.hosts import network
from prefect_hetero.clusters.hosts.network import is_own
from prefect_hetero.clusters.hosts.sagemaker import SageMakerCluster
from prefect_hetero.clusters.hosts.serving import (
    as_local,
    join_cluster,
    run_scheduler,
    without_cpu_fallback,
)
from prefect_hetero.clusters.rpc import SchedulerRPC
from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.waiting import wait_until

_METADATA_KEY = "prefect-hetero-hosts"
_POLL_SECONDS = 0.25
_SHUTDOWN_SECONDS = 30
_REMEDY = (
    "Give the cluster's Block tls_ca_file and tls_cert_file, or set insecure=True if only these "
    "hosts can reach each other."
)

# The cluster whose scheduler this process runs, for as long as it does.
_running: list[Target] = []


@dataclass(frozen=True)
class SageMakerJob:
    """The hosts that run one script. The first runs the scheduler and the flow.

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


def find_job(block: SageMakerCluster) -> SageMakerJob:
    """Take the hosts from the Block, or else from SageMaker's files."""
    if block.hosts:
        own = block.current_host or _find_current_host(block.hosts)
        return SageMakerJob(block.hosts, own, block.interface, block.model_dir)
    root = Path(block.root)
    config = Path(os.environ.get("SM_INPUT_CONFIG_DIR", root / "input" / "config"))
    resources = _read_json(config / "resourceconfig.json")
    hosts, current = resources.get("hosts"), resources.get("current_host")
    if not isinstance(hosts, list) or current not in hosts:
        raise HeteroError(
            f"{config / 'resourceconfig.json'} must list `hosts`, with `current_host` among them."
        )
    inputs = config / "inputdataconfig.json"
    channels = {}
    for name, channel in (_read_json(inputs) if inputs.exists() else {}).items():
        if channel.get("TrainingInputMode") == "Pipe":
            raise HeteroError(
                f"The channel {name!r} is in Pipe mode, which cannot be read as files. Use File "
                "or FastFile mode."
            )
        folder = os.environ.get(f"SM_CHANNEL_{name.upper()}", root / "input" / "data" / name)
        channels[os.path.abspath(folder)] = channel.get("S3DistributionType") == "ShardedByS3Key"
    return SageMakerJob(
        hosts,
        str(current),
        block.interface or resources.get("network_interface_name"),
        block.model_dir or os.environ.get("SM_MODEL_DIR", str(root / "model")),
        Path(os.environ.get("SM_OUTPUT_DIR", root / "output")) / "failure",
        channels,
    )


def _find_current_host(hosts: list[str]) -> str:
    name = socket.gethostname()
    own = [host for host in hosts if host in (name, name.partition(".")[0])]
    own = own or list(filter(is_own, hosts))
    if len(own) != 1:
        raise HeteroError(
            f"This machine ({name}) must be just one of the hosts {', '.join(hosts)}, but is "
            f"{' and '.join(own) or 'none of them'}. Say which with current_host."
        )
    return own[0]


def _read_json(path: Path) -> dict[str, Any]:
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
def run_first_host(
    block: SageMakerCluster, job: SageMakerJob, preload: Sequence[str]
) -> Iterator[None]:
    """Run the scheduler and wait for every host. On exit, send them the flow's outcome."""
    security = _security(block, job)
    host = _own_address(job, block.wait_seconds)
    with ExitStack() as stack:
        scheduler_only = as_local(block, cpu_workers=0, gpu_workers=0, require_gpu=False)
        head = stack.enter_context(run_scheduler(scheduler_only, host, block.port, security))
        scheduler = stack.enter_context(
            SchedulerRPC(cast(LocalCluster, head.cluster).scheduler_address, security)
        )
        outcome = {"failure": ""}
        try:
            target = _start_workers(block, job, scheduler, host, security, preload, stack)
            _running.append(target)
            stack.callback(_running.remove, target)
            yield
        except BaseException as error:
            # Only its type: the text of a flow's error may hold what other hosts must not log.
            text = str(error) if isinstance(error, HeteroError) else type(error).__name__
            outcome = {"failure": text or "It failed."}
            raise
        finally:
            with suppress(OSError):
                _set_metadata(scheduler, "outcome", outcome)
                wait_until(lambda: _have_left(scheduler), _SHUTDOWN_SECONDS, interval=_POLL_SECONDS)


def running_cluster() -> Target:
    """Return the cluster that `run_on_hosts` has started from this process."""
    if not _running:
        raise HeteroError(
            "On a SageMakerCluster only the first host runs the flow, and the others serve "
            "it. Have every host call `run_on_hosts(cluster, flow, ...)` in the flow's place."
        )
    return replace(_running[0], client_options=dict(_running[0].client_options))


def run_other_host(block: SageMakerCluster, job: SageMakerJob, preload: Sequence[str]) -> None:
    """Run workers for the first host's flow until it ends. Raises if it failed."""
    security, first = _security(block, job), job.hosts[0]
    address = f"{'tls' if security else 'tcp'}://{first}:{block.port}"
    with ExitStack() as stack:
        scheduler = stack.enter_context(SchedulerRPC(address, security))
        _wait_for_scheduler(scheduler, first, block.wait_seconds)
        try:
            own = network.address_of(job.interface) if job.interface else None
            settings = without_cpu_fallback(as_local(block))
            joined = stack.enter_context(
                join_cluster(settings, address, job.current, own, security, preload)
            )
        except Exception as error:
            with suppress(OSError):
                _set_metadata(
                    scheduler, "hosts", job.current, {"failure": str(error) or repr(error)}
                )
            raise
        _set_metadata(
            scheduler, "hosts", job.current, {"counts": joined.counts, "warnings": joined.warnings}
        )

        def read_outcome() -> dict[str, Any]:
            was_running = joined.is_running()
            with suppress(OSError):
                if outcome := _get_metadata(scheduler, "outcome"):
                    return outcome
            if not was_running:
                raise HeteroError(
                    f"The workers of {job.current} lost the scheduler on {first} before the flow "
                    "had ended. See that host's log."
                )
            return {}

        outcome = wait_until(read_outcome, interval=_POLL_SECONDS)
        with suppress(OSError):
            _set_metadata(scheduler, "left", job.current, True)
    if outcome["failure"]:
        raise HeteroError(f"The flow on {first} failed. {outcome['failure']}")


def _wait_for_scheduler(scheduler: SchedulerRPC, host: str, seconds: float) -> None:
    error = ""

    def answers() -> bool:
        nonlocal error
        error = scheduler.connection_error()
        return not error

    if not wait_until(answers, seconds, interval=_POLL_SECONDS):
        raise HeteroError(
            f"No Dask scheduler answered at {scheduler.address} within {seconds:g} s ({error}). "
            f"See the log of {host}, or raise wait_seconds."
        )


def _start_workers(
    block: SageMakerCluster,
    job: SageMakerJob,
    scheduler: SchedulerRPC,
    host: str,
    security: Security | None,
    preload: Sequence[str],
    stack: ExitStack,
) -> Target:
    started = time.monotonic()
    settings = without_cpu_fallback(as_local(block))
    joined = stack.enter_context(
        join_cluster(settings, scheduler.address, job.current, host, security, preload)
    )
    counts, warnings = Counter(joined.counts), list(joined.warnings)
    for report in _wait_for_hosts(scheduler, job.hosts[1:], started, block.wait_seconds):
        counts.update(report["counts"])
        warnings += report["warnings"]
    if block.gpu_workers is None and not counts["gpu"]:
        # No host has a GPU. This starts a CPU fallback worker, or raises if require_gpu is set.
        fallback = as_local(block, cpu_workers=0)
        joined = stack.enter_context(
            join_cluster(fallback, scheduler.address, job.current, host, security, preload)
        )
        counts.update(joined.counts)
        warnings += joined.warnings
    return Target(
        scheduler.address,
        client_options={"security": security} if security else {},
        expect=dict(counts),
        fixed=True,
        rmm_applied=True,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _wait_for_hosts(
    scheduler: SchedulerRPC, hosts: list[str], started: float, seconds: float
) -> list[dict[str, Any]]:
    """Return each host's report, or raise as soon as one of them reports a failure."""
    reports: dict[str, dict[str, Any]] = {}

    def have_reported() -> bool:
        reports.update(_get_metadata(scheduler, "hosts"))
        for host, report in reports.items():
            if "failure" in report:
                raise HeteroError(f"The host {host} could not join. {report['failure']}")
        return reports.keys() >= set(hosts)

    if not wait_until(have_reported, started + seconds - time.monotonic(), interval=_POLL_SECONDS):
        missing = ", ".join(host for host in hosts if host not in reports)
        raise HeteroError(
            f"{missing} did not join within {seconds:g} s. See the log there, or raise "
            "wait_seconds."
        )
    return list(reports.values())


def _security(block: SageMakerCluster, job: SageMakerJob) -> Security | None:
    files = (block.tls_ca_file, block.tls_cert_file, block.tls_key_file)
    role = "scheduler" if job.current == job.hosts[0] else "worker"
    security = None if block.insecure else network.load_tls(*files, role)
    if len(job.hosts) > 1:
        network.check_exposure(job.hosts[0], security, block.insecure, _REMEDY)
        if job.interface:
            own = network.address_of(job.interface)
            network.check_exposure(own, security, block.insecure, _REMEDY)
    return security


def _own_address(job: SageMakerJob, seconds: float) -> str:
    if len(job.hosts) == 1:
        return "127.0.0.1"
    if job.interface:
        return network.address_of(job.interface)

    def look_up() -> str | None:
        # A job's names may become known only a while after its hosts start.
        with suppress(socket.gaierror):
            return socket.gethostbyname(job.current)
        return None

    address = wait_until(look_up, seconds, interval=_POLL_SECONDS)
    if not address or (network.is_loopback(address) and not network.is_loopback(job.current)):
        raise HeteroError(
            f"The other hosts must reach {job.current}, but here that name means "
            f"{address or 'nothing'}. List the hosts by address, or set the Block's `interface`."
        )
    return address


def _have_left(scheduler: SchedulerRPC) -> bool:
    serving = {
        host for host, report in _get_metadata(scheduler, "hosts").items() if "counts" in report
    }
    return serving <= _get_metadata(scheduler, "left").keys()


def _set_metadata(scheduler: SchedulerRPC, *path_and_value: Any) -> None:
    *path, value = path_and_value
    scheduler.call("set_metadata", keys=[_METADATA_KEY, *path], value=value)


def _get_metadata(scheduler: SchedulerRPC, name: str) -> dict[str, Any]:
    return dict(scheduler.call("get_metadata", keys=[_METADATA_KEY, name], default={}))
