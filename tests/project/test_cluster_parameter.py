"""A flow's parameter `cluster` selects a cluster or raises, unless it plainly is not a cluster."""

import json
import traceback
from enum import Enum

import dask
import pandas as pd
import pytest
from distributed import LocalCluster, get_client
from prefect import flow, task
from prefect.context import FlowRunContext
from pydantic import AnyUrl, SecretStr

from prefect_hetero import HDFS, ExistingCluster, HeteroError, HeteroTaskRunner, LocalMixedCluster
from prefect_hetero.clusters.choice import choose_cluster
from prefect_hetero.flows import train_flow
from tests.storage.servers import closed_port
from tests.support import wait_until
from tests.witness import log_of, this_run

LOCAL = LocalMixedCluster()
REMOTE = ExistingCluster(address="tls://head:8786", tls_ca_file="ca", tls_cert_file="cert")
HEAD = ExistingCluster(address="tcp://head:8786")


def scheduler():
    return task(lambda: get_client().scheduler.address, name="scheduler").submit().result()


@flow(task_runner=HeteroTaskRunner())
def where(cluster=None):
    return scheduler()


def test_each_way_to_name_a_running_cluster(cluster):
    block = cluster.block()
    reference = {"$ref": {"block_document_id": str(block.save("named", overwrite=True))}}
    ways = [
        cluster.address,
        cluster.address.removeprefix("tcp://"),
        cluster.scheduler_file,
        block.model_dump(mode="json"),
    ]
    for way in ways:
        assert where(way).endswith(cluster.address.removeprefix("tcp://")), way
    assert where.with_options(validate_parameters=False)(reference) == cluster.address

    @flow(task_runner=HeteroTaskRunner())
    def with_keywords(**options):
        return scheduler()

    assert with_keywords(cluster=cluster.address) == cluster.address


def test_a_live_cluster_wins_over_the_runners_address_and_stays_open(prefect_api):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

    @flow
    def run(cluster):
        return FlowRunContext.get().task_runner.client.scheduler.address

    with LocalCluster(n_workers=0, **options) as live, closed_port() as port:
        runner = HeteroTaskRunner(address=f"tcp://127.0.0.1:{port}")
        assert run.with_options(task_runner=runner)(live) == live.scheduler_address
        assert live.status.name == "running"


@pytest.mark.parametrize(
    ("asked", "own", "expected"),
    [
        (" tcp://head:8786\n", LOCAL, HEAD),
        (AnyUrl("tcp://head:8786"), LOCAL, HEAD),
        (SecretStr("tcp://head:8786"), REMOTE, HEAD),
        (Enum("Site", {"PROD": "tcp://head:8786"}).PROD, LOCAL, HEAD),
        ({"address": "tcp://head:8786"}, LOCAL, HEAD),
        ("10.0.0.7:8786", LOCAL, ExistingCluster(address="10.0.0.7:8786")),
        ("[::1]:8786", LOCAL, ExistingCluster(address="[::1]:8786")),
        ("late/scheduler.json", LOCAL, ExistingCluster(scheduler_file="late/scheduler.json")),
        pytest.param("tls://head:8786", REMOTE, REMOTE, id="the-runner-keeps-its-tls-files"),
        pytest.param(None, "s.json", ExistingCluster(scheduler_file="s.json"), id="runners-file"),
    ],
)
def test_values_that_name_a_cluster(asked, own, expected):
    assert choose_cluster(asked, own) == expected


@pytest.mark.parametrize(
    "asked",
    [
        *(None, "", " ", {}, []),
        *(0, 3, "3", "-1", 2.5, True, [1, 2], {"k": 8}, pd.DataFrame({"a": [1, 2]})),
        *("young families", "s3://lake/clusters.json", __file__, HDFS()),
    ],
    ids=lambda asked: type(asked).__name__,
)
def test_an_empty_or_unrelated_value_leaves_the_runners_cluster(asked):
    assert choose_cluster(asked, LOCAL) is LOCAL


def test_a_scheduler_file_is_recognized_by_its_content(tmp_path):
    (tmp_path / "head").write_text(json.dumps({"address": "tcp://head:8786"}))
    (tmp_path / "centres.json").write_text("[[0, 1]]")
    assert choose_cluster(tmp_path / "head", LOCAL).scheduler_file == str(tmp_path / "head")
    assert choose_cluster(tmp_path / "centres.json", LOCAL) is LOCAL


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("never-saved", "is 'never-saved'. Give a cluster Block.*rename it"),
        ("head.internal", "is 'head.internal'"),
        ("10.0.0.7", "is '10.0.0.7'"),
        ("existing-cluster/prod", "such as 'hetero-existing-cluster/prod'"),
        ("http://head:8787/status", "such as 'tcp://head:8786'"),
        ("hetero-hdfs/never-saved", "could not be loaded"),
        ({"cpu_workers": 2}, "not its type.*hetero-local-cluster"),
        ({"address": "head:8786", "wait": 1}, "has no field 'wait'"),
        ({"block_type_slug": "hetero-mistyped"}, "No Block type 'hetero-mistyped'"),
        (LocalCluster, "is the class LocalCluster"),
    ],
)
def test_a_value_that_looks_like_a_mistyped_cluster_is_refused(prefect_api, asked, message):
    with pytest.raises(HeteroError, match=message):
        choose_cluster(asked, LOCAL)


def test_a_block_name_without_its_type_slug(cluster):
    cluster.block().save("bare", overwrite=True)
    for runner in (HeteroTaskRunner(), cluster.runner()):
        with pytest.raises(HeteroError, match="Give 'hetero-existing-cluster/bare'"):
            where.with_options(task_runner=runner)("bare")
    for own in ("hetero-existing-cluster/bare", ExistingCluster.load("bare")):
        assert choose_cluster("bare", own).address == cluster.address
    with pytest.raises(HeteroError, match="is '3'"):
        train_flow("rows", "label", "model", cluster="3")

    @flow(task_runner=cluster.runner())
    def segment(cluster):
        return scheduler(), this_run()

    address, run = segment("blue")
    assert address == cluster.address
    wait_until(lambda: "'blue', which names no Dask cluster" in log_of(run), "the warning")


@pytest.mark.parametrize(
    "asked",
    [
        "tcp://127.0.0.1:{port}?token=hunter2",
        "tcp://ada:hunter2@127.0.0.1:no-port",
        "ada:hunter2@127.0.0.1",
        "https://hunter2@127.0.0.1:{port}/",
        "https://127.0.0.1:{port}/?user=a@b&token=hunter2",
    ],
)
def test_no_secret_in_an_address_reaches_the_error(prefect_api, asked):
    with closed_port() as port, pytest.raises(HeteroError, match=r"\*\*\*") as caught:
        where(asked.format(port=port))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_malformed_address_leaves_no_default_client(prefect_api):
    with pytest.raises(HeteroError, match="Could not connect"):
        where("tcp://127.0.0.1:no-port")
    with pytest.raises(ValueError, match="No global client"):
        get_client()
    assert dask.delayed(sum)([1, 2]).compute() == 3


def test_no_secret_in_an_address_reaches_a_blocks_error():
    with pytest.raises(ValueError, match=r"tcp://\*\*\*@head") as caught:
        ExistingCluster(address="tcp://a:hunter2@head:1", tls_ca_file="a", tls_cert_file="b")
    assert "hunter2" not in str(caught.value)
