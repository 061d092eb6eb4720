"""`prefect_dask.get_dask_client()` and its asynchronous twin, with and without TLS."""

import asyncio

import dask
import pytest
from distributed import Event, Security, as_completed, get_client, wait
from prefect import flow, task
from prefect.context import FlowRunContext
from prefect_dask import DaskTaskRunner, get_async_dask_client, get_dask_client

from prefect_hetero import HeteroTaskRunner
from tests.clusters import ProcessCluster
from tests.platforms.helpers import certificates
from tests.witness import pool


@pytest.fixture(scope="module", params=["tcp", "tls"])
def block(request, prefect_api, tmp_path_factory):
    if request.param == "tcp":
        yield request.getfixturevalue("cluster").block()
        return
    folder = tmp_path_factory.mktemp("tls")
    files = certificates(folder)
    ca, pem = files["tls_ca_file"], files["tls_cert_file"]
    flags = ["--protocol", "tls", "--tls-ca-file", ca, "--tls-cert", pem]
    security = Security(tls_ca_file=ca, tls_client_cert=pem, require_encryption=True)
    with ProcessCluster(folder, cpu=0, gpu=0, scheduler_args=flags, security=security) as cluster:
        for name in ("cpu-0", "gpu-0"):
            cluster.add_worker(name, *flags)
        yield cluster.block(**files)


def pools_used():
    """Return the pools that ran work through a temporary client, beside it, and after it."""
    with get_dask_client(timeout="30s") as client:
        futures = client.map(pool, range(8), pure=False)
        wait(futures, timeout=30)
        found = {future.result() for future in as_completed(futures)}
        kept = dask.delayed(pool)().persist()
        found.add(client.compute(dask.delayed(str)(kept)).result())
    assert client.status == "closed"
    return found | {kept.compute(), get_client().submit(pool, pure=False).result()}


async def pools_used_async():
    async with get_async_dask_client() as client:
        futures = client.map(pool, range(8), pure=False)
        await wait(futures, timeout=30)
        found = set(await client.gather(futures))
    return found | {dask.delayed(pool)().compute()}


def test_in_a_flow_and_its_tasks(block):
    @flow(task_runner=HeteroTaskRunner(block))
    def run():
        before = pools_used()
        in_tasks = [task(pools_used, tags=[tag]).submit() for tag in ("cpu", "gpu", "gpu")]
        with get_dask_client():
            outliving = task(lambda: Event("closed").wait(60), name="outlive").submit()
        Event("closed").set()
        assert outliving.result()
        Event("closed").clear()
        return before, [each.result() for each in in_tasks], pools_used(), task(pools_used)()

    assert run() == ({"cpu"}, [{"cpu"}, {"gpu"}, {"gpu"}], {"cpu"}, {"cpu"})


def test_in_an_asynchronous_flow_and_its_tasks(block):
    @flow(task_runner=HeteroTaskRunner(block))
    async def run():
        before = await pools_used_async()
        in_tasks = [task(pools_used_async, tags=[tag]).submit() for tag in ("cpu", "gpu")]
        return before, [each.result() for each in in_tasks], await pools_used_async(), pools_used()

    assert asyncio.run(run()) == ({"cpu"}, [{"cpu"}, {"gpu"}], {"cpu"}, {"cpu"})


def test_the_stock_runner_still_gets_its_own_client(cluster):
    def name_of_client():
        with get_dask_client() as client:
            return client.id

    @flow(task_runner=HeteroTaskRunner(cluster.block(), client_kwargs={"name": "ours"}))
    def ours():
        return name_of_client()

    @flow(task_runner=DaskTaskRunner(address=cluster.address, client_kwargs={"name": "stock"}))
    def stock():
        # The stock runner connects at the first use of its client.
        assert FlowRunContext.get().task_runner.client.status == "running"
        return name_of_client()

    assert "-ours-" in ours()
    assert "-stock-" in stock()
