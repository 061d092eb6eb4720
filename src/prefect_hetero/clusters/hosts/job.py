"""What one host knows of the job that it is part of."""

import json
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect_hetero.clusters.hosts.network import is_own
from prefect_hetero.clusters.hosts.sagemaker import SageMakerCluster
from prefect_hetero.errors import HeteroError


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
