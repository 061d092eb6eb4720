"""Blocks that are given to `run_deployment`, which sends them through the server as dicts."""

import pytest
from prefect import flow, get_client
from prefect.blocks.core import Block
from prefect.blocks.system import Secret
from prefect.deployments import run_deployment
from prefect.exceptions import ParameterTypeError
from prefect.flow_engine import run_flow
from prefect_aws import AwsCredentials

from prefect_hetero import (
    HDFS,
    EC2Cluster,
    ExistingCluster,
    KubernetesCluster,
    LocalMixedCluster,
    RMMConfig,
    SageMakerCluster,
)
from prefect_hetero.flows import Cluster, Storage
from prefect_hetero.flows.settings import StorageOptions
from prefect_hetero.storage.credentials import credentials_of
from tests.storage.test_settings import KEYTAB

EC2 = {"image": "image", "ami": "ami-1", "instance_profile": "dask"}
BLOCKS = {
    "hdfs": HDFS(host="lake", keytab="/etc/etl.keytab"),
    "hdfs-secret": HDFS(host="lake", keytab_content=KEYTAB),
    "rmm": RMMConfig(pool_size=1.0),
    "existing": ExistingCluster(address="tcp://head:8786", rmm=RMMConfig(pool_size="1GB")),
    "local": LocalMixedCluster(cpu_workers=3),
    "kubernetes": KubernetesCluster(image="image", gpu_pod={"node_selector": {"gpu": "a100"}}),
    "ec2": EC2Cluster(**EC2),
    "ec2-secret": EC2Cluster(**EC2, env={"TOKEN": "hunter2"}),
    "sagemaker": SageMakerCluster(hosts=["a", "b"]),
}


def received(value, *annotations):
    """Deploy a flow with parameters of these types, and return what a run of it gets for each."""

    def take(first, second=None):
        return [first, second][: len(annotations)]

    types = dict(zip(("first", "second"), annotations, strict=False))
    take.__annotations__ = {name: kind for name, kind in types.items() if kind}
    deployed = flow(take)
    with get_client(sync_client=True) as client:
        deployment = client.create_deployment(
            client.create_flow(deployed),
            "blocks",
            parameter_openapi_schema=deployed.parameters.model_dump_for_openapi(),
            enforce_parameter_schema=True,
        )
    run = run_deployment(deployment, parameters=dict.fromkeys(types, value), timeout=0)
    assert "hunter2" not in repr(run.parameters)
    return run_flow(deployed, flow_run=run, parameters=run.parameters)


def saved(block):
    block.model_copy().save("passed", overwrite=True)
    return type(block).load("passed")


def fields(block):
    """Return a Block's type and content, secrets too, but not where it is saved."""
    values = {name: getattr(block, name) for name in type(block).model_fields}
    return type(block), {k: fields(v) if isinstance(v, Block) else v for k, v in values.items()}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_saved_block_arrives_with_all_its_fields(prefect_api, name):
    block = BLOCKS[name]
    shared = {HDFS: Storage, RMMConfig: RMMConfig | None}.get(type(block), Cluster)
    assert list(map(fields, received(saved(block), type(block), shared))) == [fields(block)] * 2


def test_credentials_arrive_with_or_without_a_type(prefect_api):
    keys = saved(AwsCredentials(aws_access_key_id="key", aws_secret_access_key="hunter2"))
    lake = saved(BLOCKS["hdfs-secret"])
    # A change that was made after loading is kept.
    lake.port = 9000
    for block in (keys, lake):
        arrived = received(block, Storage, None)
        assert list(map(credentials_of, arrived)) == [credentials_of(block)] * 2
    (options,) = received(saved(Secret(value={"secret": "hunter2"})), StorageOptions)
    assert options.get() == {"secret": "hunter2"}


def test_an_unsaved_block_arrives_unless_it_holds_a_secret(prefect_api):
    assert fields(*received(BLOCKS["ec2"], Cluster)) == fields(BLOCKS["ec2"])
    for name, annotation in [("hdfs-secret", Storage), ("ec2-secret", Cluster)]:
        with pytest.raises(ParameterTypeError, match="Save the Block first"):
            received(BLOCKS[name], annotation)
