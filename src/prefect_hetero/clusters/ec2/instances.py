"""Starts one instance with dask-cloudprovider.

Its own `EC2Cluster` is not used: it has one kind of worker, opens a security group to the internet,
and puts TLS keys into user data. Its `EC2Instance` does none of that, if given all its settings.
"""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from dask_cloudprovider.aws.ec2 import EC2Instance
from dask_cloudprovider.generic.vmcluster import VMCluster

from prefect_hetero.clusters.ec2.block import EC2Cluster


@dataclass(frozen=True)
class Setting:
    """What all the instances of a cluster share."""

    block: EC2Cluster
    cluster: str
    tags: dict[str, str]
    region: str
    vpc: str
    subnet: str
    groups: list[str]


class _Manager:
    """As much of a `VMCluster` as an `EC2Instance` uses."""

    debug = False
    render_cloud_init = VMCluster.render_cloud_init
    render_process_cloud_init = VMCluster.render_process_cloud_init

    def __init__(self, session: Any, name: str) -> None:
        self.boto_session, self.uuid = session, name

    def _log(self, message: str) -> None:
        """The run's log says what matters."""


async def launch(
    session: Any, setting: Setting, role: str, name: str, command: list[str]
) -> dict[str, Any]:
    """Start an instance that runs a command in the image, and terminates when that ends."""
    block, is_gpu = setting.block, role == "gpu"
    profile = block.instance_profile
    tags = setting.tags | {"Name": name}
    instance = EC2Instance(
        _Manager(session, setting.cluster),
        {},
        region=setting.region,
        bootstrap=False,
        # Each is an item of a YAML list, and JSON's strings are YAML's too.
        extra_bootstrap=[json.dumps(line) for line in block.setup_commands],
        ami=(is_gpu and block.gpu_ami) or block.ami,
        docker_image=(is_gpu and block.gpu_image) or block.image,
        docker_args="--init --ipc=host",
        env_vars={},
        instance_type=getattr(block, f"{role}_instance_type"),
        gpu_instance=is_gpu,
        vpc=setting.vpc,
        subnet_id=setting.subnet,
        security_groups=setting.groups,
        filesystem_size=block.disk_gb,
        iam_instance_profile={"Arn" if profile.startswith("arn:") else "Name": profile},
        instance_tags=tags,
        volume_tags=tags,
        use_private_ip=not block.public_ip,
        enable_detailed_monitoring=False,
        spot=block.spot and role != "scheduler",
    )
    # The template puts the command between YAML's single quotes.
    instance.name, instance.command = name, shlex.join(command).replace("'", "''")
    await instance.create_vm()
    return dict(instance.instance)
