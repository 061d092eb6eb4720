"""`cluster up`, `worker` and `run_on_hosts`, on this machine's loopback addresses."""

import json
import signal
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest
from prefect import flow, task

from prefect_hetero import (
    ExistingCluster,
    HeteroError,
    HeteroTaskRunner,
    LocalMixedCluster,
    SageMakerCluster,
    run_on_hosts,
    scale,
)
from prefect_hetero.cli import main
from prefect_hetero.clusters.lifecycle import open_cluster
from tests.platforms.helpers import COMMAND, Process, certificates, flags, free_port
from tests.witness import here


def test_a_long_lived_cluster_takes_workers_serves_flows_and_ends(prefect_api, tmp_path):
    tls, file = certificates(tmp_path), tmp_path / "scheduler.json"
    LocalMixedCluster(cpu_workers=1, cpu_resources={"SSD": 1}).save("joiner", overwrite=True)
    # What an earlier job left behind.
    file.write_text(json.dumps({"address": f"tls://127.0.0.1:{free_port()}"}))
    shared = ["--scheduler-file", file, *flags(tls)]
    pools = '{"cpu_workers": 0, "gpu_workers": 0, "max_gpu_workers": 1}'
    joining = ["worker", "--name", "other", "--block", "hetero-local-cluster/joiner", *shared]

    @flow(task_runner=HeteroTaskRunner(ExistingCluster(scheduler_file=file, **tls)))
    def uses():
        scale("gpu", 1)
        tags = ["gpu", "cpu", "dask-resource:SSD=1"]
        return [task(here, tags=[tag]).submit().result() for tag in tags]

    with (
        Process([*COMMAND, *joining], tmp_path / "w.log", PREFECT_API_URL=prefect_api) as worker,
        Process(
            [*COMMAND, "cluster", "up", "--port", "0", "--settings", pools, *shared],
            tmp_path / "up.log",
        ) as head,
    ):
        worker.wait_for("with 1 CPU worker and 0 GPU workers")
        assert json.loads(file.read_text())["address"] in head.output.splitlines()
        assert uses() == ["gpu-0", "other-cpu-0", "other-cpu-0"]

        roots = [psutil.Process(each.popen.pid) for each in (head, worker)]
        processes = [*roots, *(child for root in roots for child in root.children(recursive=True))]
        sockets = [(s, process) for process in processes for s in process.net_connections()]
        listening = [(s.laddr, process.cmdline()) for s, process in sockets if s.status == "LISTEN"]
        assert {address.ip for address, _ in listening} == {"127.0.0.1"}, listening

        head.popen.send_signal(signal.SIGTERM)
        assert (head.exit_code(), worker.exit_code()) == (0, 0)
        assert "Traceback" not in head.output + worker.output
        assert not file.exists()
        _, alive = psutil.wait_procs(processes, timeout=10)
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cluster up --host 0.0.0.0", "runs any code that is sent to it. Give --tls-ca-file"),
        ("worker tcp://127.0.0.1:{taken} --host 0.0.0.0", "runs any code"),
        ("cluster up --port {taken}", "as it is in use"),
        ("cluster up --tls-ca-file {file}", "needs both"),
        ("cluster up --tls-ca-file {file} --tls-cert-file {file}", "must be readable PEM"),
        ("cluster up --tls-ca-file {file}x --tls-cert-file {file}", "does not exist"),
        ("cluster up --insecure --tls-ca-file {file}", "exclude each other"),
        ("cluster up --interface no-such-one", "interface cannot be used"),
        ("cluster up --settings [1]", "needs a JSON object"),
        ('cluster up --settings {{"cpu_thread":1}}', "Did you mean 'cpu_threads'"),
        ("cluster up --scheduler-file {file}x/y", "cannot be written to"),
        ("worker", "Give either"),
        ("worker localhost", "must be like tls://head:8786"),
        ("worker tls://127.0.0.1:{taken}", "needs TLS"),
        ("worker --scheduler-file {file} --wait 0", "holds no address"),
        ("worker 127.0.0.1:{taken} --cpu-workers 0", "nothing would join"),
    ],
)
def test_mistakes_are_explained(words, message, tmp_path, capsys, monkeypatch):
    # The command would otherwise set these for the rest of the tests.
    monkeypatch.setenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    monkeypatch.setenv("DASK_LOGGING__DISTRIBUTED", "critical")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (file := tmp_path / "file").write_text("neither JSON nor PEM")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert main(words.format(taken=server.getsockname()[1], file=file).split()) == 1
    assert message in capsys.readouterr().err


def test_a_failed_flow_shows_in_the_exit_code_of_every_host(prefect_api, tmp_path):
    hosts = ["127.0.0.1", "127.0.0.2"]
    fields = {"hosts": hosts, "port": free_port(), "cpu_workers": 1, "gpu_workers": 0}
    with ExitStack() as stack:
        second, first = (
            stack.enter_context(
                Process(
                    [sys.executable, "-m", "tests.platforms.job", json.dumps(own)],
                    tmp_path / f"{host}.log",
                    PREFECT_API_URL=prefect_api,
                )
            )
            for host in reversed(hosts)
            for own in [fields | {"current_host": host}]
        )
        assert (first.exit_code(), second.exit_code()) == (1, 1)
    assert "ValueError: the task failed on purpose" in first.output
    assert "The flow on 127.0.0.1 failed. ValueError" in second.output


def test_a_job_that_cannot_start_says_why(prefect_api, tmp_path):
    nothing = flow(lambda: None, name="nothing")
    alone = {"wait_seconds": 0, "port": free_port(), "hosts": ["127.0.0.1", "127.0.0.2"]}
    with pytest.raises(HeteroError, match=r"No Dask scheduler answered at tcp://127\.0\.0\.1"):
        run_on_hosts(SageMakerCluster(**alone, current_host="127.0.0.2"), nothing)
    with pytest.raises(HeteroError, match="Say which with current_host"):
        run_on_hosts(SageMakerCluster(**alone), nothing)
    with pytest.raises(HeteroError, match="this is no SageMaker job"):
        run_on_hosts(SageMakerCluster(root=tmp_path), nothing)
    with pytest.raises(HeteroError, match="Have every host call `run_on_hosts"):
        open_cluster(SageMakerCluster())

    (config := tmp_path / "input" / "config").mkdir(parents=True)
    (tmp_path / "output").mkdir()
    resources = {"hosts": ["0.0.0.0", "127.0.0.2"], "current_host": "0.0.0.0"}
    (config / "resourceconfig.json").write_text(json.dumps(resources))
    with pytest.raises(HeteroError, match="set insecure=True"):
        run_on_hosts(SageMakerCluster(root=tmp_path), nothing)
    assert "set insecure=True" in (tmp_path / "output" / "failure").read_text()
    (config / "inputdataconfig.json").write_text('{"train": {"TrainingInputMode": "Pipe"}}')
    with pytest.raises(HeteroError, match="'train' is in Pipe mode"):
        run_on_hosts(SageMakerCluster(root=tmp_path), nothing)
