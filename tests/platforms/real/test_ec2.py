"""The EC2 Block against moto. An instance is a process that runs the command in its user data."""

import base64
import json
import logging
import os
import shlex
import sys
import threading
import time

import boto3
import pytest
import yaml
from distributed import get_worker
from moto.server import ThreadedMotoServer
from prefect import flow, task
from prefect_aws import AwsCredentials

from prefect_hetero import EC2Cluster, HeteroError, HeteroTaskRunner, PlacementError
from prefect_hetero.clusters.ec2.account import CLUSTER_TAG, CREATED_TAG, Account
from prefect_hetero.clusters.lifecycle import open_cluster
from tests.platforms.helpers import Process
from tests.support import wait_until
from tests.witness import this_run

RUNNING = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]


class Cloud:
    """Boots what moto has started. `booted` has each instance's description and `runcmd`."""

    def __init__(self, folder):
        self.ec2, self.ssm = boto3.client("ec2"), boto3.client("ssm")
        self.booted, self._processes, self._folder = {}, {}, folder

    def running(self):
        found = self.ec2.describe_instances(Filters=RUNNING)["Reservations"]
        return {each["InstanceId"]: each for group in found for each in group["Instances"]}

    def groups(self):
        ours = [{"Name": "tag-key", "Values": [CLUSTER_TAG]}]
        return self.ec2.describe_security_groups(Filters=ours)["SecurityGroups"]

    def leftovers(self):
        return [*self.running(), *self.groups(), *self.ssm.describe_parameters()["Parameters"]]

    def step(self):
        running = self.running()
        for id in self._processes.keys() - running.keys():
            self._processes.pop(id).kill()
        for id, instance in running.items():
            if id not in self._processes:
                self._boot(id, instance)
            elif not self._processes[id].running:
                assert self.booted[id]["runcmd"][-1] == "shutdown -h now"
                self.ec2.terminate_instances(InstanceIds=[id])

    def _boot(self, id, instance):
        found = self.ec2.describe_instance_attribute(InstanceId=id, Attribute="userData")
        text = base64.b64decode(found["UserData"]["Value"]).decode()
        runcmd = yaml.safe_load(text)["runcmd"]
        words = shlex.split(runcmd[-2])
        image = next(word for word in words[2:] if not word.startswith("-"))
        command = ["false"] if image == "missing" else words[words.index(image) + 1 :]
        self._processes[id] = Process(command, self._folder / f"{id}.log", TMPDIR=self._folder)
        self.booted[id] = instance | {"runcmd": runcmd, "user data": text}


@pytest.fixture(scope="module")
def aws():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
            "ACCESS_KEY_ID": "testing",
            "SECRET_ACCESS_KEY": "the-aws-secret",
            "DEFAULT_REGION": "us-east-1",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        ec2 = boto3.client("ec2")
        vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.7.0/24")["Subnet"]["SubnetId"]
        boto3.client("iam").create_instance_profile(InstanceProfileName="dask")
        yield {
            "image": "hetero:1",
            "ami": "ami-0123456789abcdef0",
            "instance_profile": "dask",
            "subnet_id": subnet,
            "cpu_instance_type": "m5.large",
            "gpu_instance_type": "g4dn.xlarge",
            "cpu_threads": 2,
            "wait_seconds": 120,
        }
    server.stop()


@pytest.fixture
def cloud(aws, tmp_path):
    """Afterwards, nothing may be left in it."""
    cloud, stop = Cloud(tmp_path), threading.Event()

    def repeat():
        while not stop.wait(0.5):
            cloud.step()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    yield cloud
    stop.set()
    thread.join()
    left = cloud.leftovers()
    if running := list(cloud.running()):
        cloud.ec2.terminate_instances(InstanceIds=running)
    cloud.step()
    assert left == []


def describe():
    worker = get_worker()
    return worker.name.split("-", 2)[2], worker.address[:3], os.getenv("TOKEN")


def tags_of(resource):
    return {tag["Key"]: tag["Value"] for tag in resource["Tags"]}


def test_instances_join_their_pools_and_go_after_a_failed_flow(aws, cloud, prefect_api):
    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "the-aws-secret"}
    AwsCredentials(**keys).save("testing", overwrite=True)
    block = EC2Cluster(
        **aws,
        credentials="aws-credentials/testing",
        cpu_workers=1,
        cpu_resources={"it's": 1},
        gpu_workers=0,
        max_gpu_workers=2,
        scale_down_seconds=1,
        gpu_image="hetero:1-cuda",
        env={"TOKEN": "hunter2"},
        setup_commands=["echo 'a: b' # c"],
        tags={"team": "fares"},
    )

    @flow(task_runner=HeteroTaskRunner(block))
    def uses():
        assert task(describe).submit().result() == ("cpu-0-cpu-0", "tls", "hunter2")
        assert len(cloud.running()) == 2
        assert task(describe, tags=["gpu"]).submit().result() == ("gpu-1-gpu-0", "tls", "hunter2")
        wait_until(lambda: len(cloud.running()) == 2, "the GPU instance to go")
        raise LookupError(this_run(), *cloud.groups(), cloud.ssm.describe_parameters())

    with pytest.raises(LookupError) as caught:
        uses()
    run, group, parameters = caught.value.args

    scheduler, cpu, gpu = instances = cloud.booted.values()
    assert [each["InstanceType"] for each in instances] == ["m6i.large", "m5.large", "g4dn.xlarge"]
    assert ["--gpus=all" in each["user data"] for each in instances] == [False, False, True]
    assert " hetero:1-cuda " in gpu["user data"]
    assert cpu["runcmd"][0] == "echo 'a: b' # c"
    assert f"tls://{scheduler['PrivateIpAddress']}:8786" in cpu["user data"]
    for each in instances:
        assert not any(s in each["user data"] for s in ("hunter2", "aws-secret", "BEGIN"))
        assert each["IamInstanceProfile"]["Arn"].endswith("/dask")
        assert (each["SubnetId"], each.get("PublicIpAddress")) == (aws["subnet_id"], None)
        (interface,) = each["NetworkInterfaces"]
        assert [g["GroupId"] for g in interface["Groups"]] == [group["GroupId"]]
    for each in [*instances, group]:
        assert {"prefect.io/flow-run-id": run, "team": "fares"}.items() <= tags_of(each).items()
    assert [each["Type"] for each in parameters["Parameters"]] == ["SecureString"]
    opened = [(r["ToPort"], ip["CidrIp"]) for r in group["IpPermissions"] for ip in r["IpRanges"]]
    assert opened == [(8786, "10.0.0.0/16")]


def test_a_worker_that_ends_at_boot_fails_the_start_and_leaves_nothing(aws, cloud):
    block = EC2Cluster(**aws, cpu_workers=0, gpu_image="missing")
    with pytest.raises(PlacementError, match=r"-gpu-0\) is terminated"), open_cluster(block):
        pass
    assert len(cloud.booted) == 2


def test_what_cannot_work_is_refused_and_leaves_nothing(aws, cloud, prefect_api):
    wide = cloud.ec2.create_security_group(GroupName="wide", Description="wide")["GroupId"]
    rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "CidrIp": "0.0.0.0/0"}
    cloud.ec2.authorize_security_group_ingress(GroupId=wide, **rule)
    for settings, message in [
        ({"security_groups": [wide]}, "lets in 0.0.0.0/0"),
        ({"gpu_instance_type": "m5.large"}, "has no NVIDIA GPU"),
        ({"subnet_id": "subnet-1"}, "InvalidSubnetID"),
        ({"env": {"A": "a" * 9000}}, "too large"),
        ({"credentials": "aws-credentials/none"}, "could not be loaded"),
        ({"instance_profile": "none"}, "could not start a m6i.large instance"),
    ]:
        with pytest.raises(HeteroError, match=message), open_cluster(EC2Cluster(**aws | settings)):
            pass


def test_the_instances_of_a_killed_flow_end_themselves(aws, cloud, tmp_path):
    fields = aws | {"cpu_workers": 1, "gpu_workers": 0, "idle_timeout_seconds": 10}
    command = [sys.executable, "-m", "tests.platforms.real.owner", "EC2Cluster", json.dumps(fields)]
    with Process(command, tmp_path / "owner.log") as owner:
        owner.wait_for("The cluster is up.")
    assert len(cloud.running()) == 2
    wait_until(lambda: not cloud.running(), "the instances to end")

    # The next run removes the rest, once it is old enough not to be that of a starting run.
    account, (group,) = Account(EC2Cluster(**fields)), cloud.groups()
    account.remove_abandoned()
    assert len(cloud.leftovers()) == 2
    yesterday = {"Key": CREATED_TAG, "Value": str(time.time() - 86400)}
    cloud.ec2.create_tags(Resources=[group["GroupId"]], Tags=[yesterday])
    account.remove_abandoned()
