"""Each cluster Block gives a run the cluster that it describes."""

import os
import threading

import dask
import psutil
import pytest
import trustme
from distributed import Security, get_client, get_worker
from prefect import flow, task

from prefect_hetero import (
    ExistingCluster,
    HeteroError,
    HeteroTaskRunner,
    LocalMixedCluster,
    PlacementError,
)
from prefect_hetero.execution.session import flow_context
from prefect_hetero.report import performance
from tests.support import wait_until
from tests.witness import complete_log, here, log_of, this_run


def run_on(block, function=here, tags=("cpu", "gpu")):
    @flow(task_runner=HeteroTaskRunner(block))
    def run():
        return [task(function, tags=[tag]).submit().result() for tag in tags], this_run()

    return run()


def describe():
    worker = get_worker()
    own = {k: v for k, v in worker.state.total_resources.items() if not k.startswith("hetero-")}
    return worker.state.nthreads, worker.memory_manager.memory_limit, own, worker.ip


def test_a_local_cluster_starts_both_kinds_and_leaves_nothing(prefect_api):
    block = LocalMixedCluster(
        cpu_workers=3,
        gpu_workers=1,
        cpu_threads=2,
        gpu_threads=1,
        cpu_memory_limit="2GB",
        gpu_memory_limit="3GB",
        cpu_resources={"SSD": 2},
        visible_devices=[],
        wait_seconds=1000,
    )

    @flow(task_runner=HeteroTaskRunner(block))
    def run():
        with pytest.raises(PlacementError, match="this cluster cannot grow"):
            task(here, tags=["dask-resource:GPU=2"]).submit().result()
        found = [task(describe, tags=[tag]).submit().result() for tag in ("cpu", "gpu")]
        return found, list(get_client().run(os.getpid).values())

    found, processes = run()
    assert found == [
        (2, 2 * 10**9, {"SSD": 2}, "127.0.0.1"),
        (1, 3 * 10**9, {"GPU": 1}, "127.0.0.1"),
    ]
    assert len(set(processes)) == 4
    assert not any(map(psutil.pid_exists, processes))


def test_our_workers_wake_less_often_unless_the_user_or_a_report_needs_it(prefect_api, tmp_path):
    block = LocalMixedCluster(cpu_workers=1, gpu_workers=0, visible_devices=[])

    def milliseconds(dask_worker):
        timers = dask_worker.periodic_callbacks
        return [timers[name].callback_time for name in ("tick", "profile", "memory_monitor")]

    @flow(task_runner=HeteroTaskRunner(block))
    def run():
        context = flow_context("The test")
        found = [*context.client.run(milliseconds).values()]
        with performance.recorded(str(tmp_path), context):
            found += context.client.run(milliseconds).values()
        return [*found, *context.client.run(milliseconds).values()]

    with dask.config.set({"distributed.worker.memory.monitor-interval": "70ms"}):
        assert run() == [[500, 100, 70], [500, 10, 70], [500, 100, 70]]
    assert dask.config.get("distributed.admin.tick.interval") == "20ms"


def test_a_worker_that_fails_to_start_says_why(prefect_api):
    block = LocalMixedCluster(cpu_workers=1, visible_devices=[], gpu_worker_options={"colour": 1})
    with pytest.raises(HeteroError, match=r"failed to start.*colour"):
        run_on(block)


def test_a_scheduler_file_and_workers_may_come_late(start_cluster, tmp_path):
    cluster = start_cluster(cpu=1, gpu=0)
    late = tmp_path / "late.json"
    with pytest.raises(HeteroError, match=r"late\.json does not exist, after 0 s"):
        run_on(ExistingCluster(scheduler_file=late, wait_seconds=0))
    with pytest.raises(PlacementError, match="waits for 2 of them"):
        run_on(cluster.block(cpu_workers=2, wait_seconds=0.2))

    threading.Timer(0.5, late.write_text, [cluster.scheduler_file.read_text()]).start()

    @flow(
        task_runner=HeteroTaskRunner(ExistingCluster(scheduler_file=late, rmm={"pool_size": 0.9}))
    )
    def run():
        waiting = task(here, tags=["gpu"]).submit()
        cluster.add_worker("gpu-late")
        return waiting.result(), this_run()

    worker, run_id = run()
    assert worker == "gpu-late"
    # The RMM settings were offered to the late joiner, and to no CPU worker.
    wait_until(lambda: "GPU worker gpu-late: it has no GPU" in log_of(run_id), "a warning")
    wait_until(lambda: "may starve" in log_of(run_id), "a warning")
    assert "worker cpu-0:" not in complete_log(run_id, "here")
    assert sorted(cluster.workers().values()) == ["cpu-0", "gpu-late"]


def test_tls(start_cluster, tmp_path):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "member.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ["--protocol", "tls", "--tls-ca-file", ca, "--tls-cert", pem]
    security = Security(tls_ca_file=ca, tls_client_cert=pem, require_encryption=True)
    cluster = start_cluster(cpu=0, gpu=0, scheduler_args=flags, security=security)
    cluster.add_worker("cpu-0", *flags)

    def nested():
        return get_client().submit(here).result()

    block = cluster.block(tls_ca_file=ca, tls_cert_file=pem)
    assert run_on(block, nested, ["cpu"])[0] == ["cpu-0"]
    with pytest.raises(HeteroError, match="TLS"):
        run_on(cluster.block(wait_seconds=1))
