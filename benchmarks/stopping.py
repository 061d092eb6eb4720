"""Measures how long a run's work continues after the run is cancelled, killed or timed out.

Exits with 1 if a limit is exceeded.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from distributed import Client, get_client
from prefect import flow, task
from prefect import get_client as prefect_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL
from prefect.states import Cancelling
from xgboost.callback import TrainingCallback

from benchmarks.job import Job, generate, with_hetero
from benchmarks.measuring import Samples, Targets, hardware
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero import ExistingCluster, HeteroTaskRunner, make_dmatrix, read_data, train_xgboost
from prefect_hetero.utils.waiting import wait_until

SIGNALS = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}
IN_PREFECT, TIMEOUT = "cancelled in Prefect", "a task's timeout"
TIMEOUT_SECONDS = 8


class TouchMarker(TrainingCallback):
    def __init__(self, marker: Path) -> None:
        self.marker = marker

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self.marker.touch()
        return False


@flow(task_runner=HeteroTaskRunner())
def endless(folder: str, cluster: ExistingCluster, timeout: float | None = None) -> None:
    """Train forever, while another task waits for Dask work that never ends either."""

    def spin() -> None:
        Path(folder, "spinning").touch()
        while True:
            time.sleep(0.05)

    @task(timeout_seconds=timeout)
    def nested() -> None:
        get_client().submit(spin, pure=False).result()

    Path(folder, "run").write_text(str(flow_run.id))
    matrix = make_dmatrix.submit(read_data.submit(f"{folder}/../job"), label="label").result()
    Path(folder, "submitted").touch()
    train = train_xgboost.with_options(timeout_seconds=timeout)
    model = train.submit(matrix, rounds=10**6, callbacks=[TouchMarker(Path(folder, "training"))])
    nested.submit().wait()
    model.wait()


def until(condition: Callable[[], Any], what: str) -> Any:
    if not (value := wait_until(condition, 120, interval=0.05)):
        raise RuntimeError(f"Waited two minutes for {what}.")
    return value


@contextmanager
def running_flow(
    way: str, scratch: str, address: str
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Run the endless flow in a process of its own, and wait until all of it is busy."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", "benchmarks.stopping", "--victim", way, str(folder), address]
    environment = os.environ | {"PREFECT_API_URL": PREFECT_API_URL.value()}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            if way == IN_PREFECT:
                until(lambda: start_deployment(folder.name), "the deployment")
            until(lambda: all((folder / n).exists() for n in ("training", "spinning")), "work")
            yield process, folder
        finally:
            process.terminate()


def start_deployment(name: str) -> object:
    with prefect_client(sync_client=True) as api, suppress(ObjectNotFound):
        return api.create_flow_run_from_deployment(
            api.read_deployment_by_name(f"endless/{name}").id
        )
    return None


def run_endless_flow(way: str, folder: str, address: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    given = {"folder": folder, "cluster": ExistingCluster(address=address)}
    if way == IN_PREFECT:
        endless.serve(Path(folder).name, parameters=given | {"cluster": {"address": address}})
    else:
        endless(**given, timeout=TIMEOUT_SECONDS if way == TIMEOUT else None)


def seconds_to_stop(way: str, scratch: str, client: Client) -> float:
    def is_free() -> bool:
        threads = client.run(lambda dask_worker: len(dask_worker.active_keys))
        return not any(threads.values()) and not any(client.processing().values())

    with running_flow(way, scratch, client.scheduler.address) as (process, folder):
        start = time.time()
        if way in SIGNALS:
            process.send_signal(SIGNALS[way])
        elif way == IN_PREFECT:
            with prefect_client(sync_client=True) as api:
                api.set_flow_run_state(UUID((folder / "run").read_text()), Cancelling())
        else:
            start = (folder / "submitted").stat().st_mtime + TIMEOUT_SECONDS
        until(is_free, "the work to stop")
        return time.time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--victim", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.victim:
        run_endless_flow(*given.victim)
        return 0
    print(hardware(), flush=True)
    targets, next_run = Targets(), Samples()
    with (
        tempfile.TemporaryDirectory() as scratch,
        prefect_server(),
        warm_cluster(cpu_workers=1, gpu_workers=2, gpu_threads=1, visible_devices=[]) as address,
        Client(address, set_as_default=False) as client,
    ):
        job = Job(generate(Path(scratch, "job"), 20_000, files=4), rounds=2)
        with_hetero(job, address)
        for way in [*SIGNALS, IN_PREFECT, TIMEOUT]:
            samples = Samples()
            for _ in range(given.repeats):
                samples.seconds.append(seconds_to_stop(way, scratch, client))
                if way == "SIGKILL":
                    start = time.monotonic()
                    with_hetero(job, address)
                    next_run.seconds.append(samples.seconds[-1] + time.monotonic() - start)
            targets.at_most(f"{way}: {samples}. The longest", max(samples.seconds), 5)
    targets.at_most(f"From SIGKILL to a model: {next_run}. The longest", max(next_run.seconds), 60)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
