"""Runs many flows on one cluster, and kills a worker at a seeded random moment in most of them.

Exits with 1 if a flow hangs, fails or gives a wrong model, or if memory does not stay flat.
"""

import argparse
import faulthandler
import gc
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from distributed import Client
from prefect import flow, task

from benchmarks.job import Job, auc, generate
from benchmarks.measuring import Targets, hardware
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero import ExistingCluster, HeteroTaskRunner, make_dmatrix, read_data, train_xgboost

ROWS = 40_000
# With this objective, the cover of each tree is the number of rows that it was grown on.
PARAMS = {"objective": "reg:squarederror", "max_depth": 6}
HANG_SECONDS = 180
# These two are never killed, so that their memory reflects all the runs.
NEVER_KILLED = ("cpu-0", "gpu-0")
FLAT_MB = 30


@task(tags=["cpu"])
def shuffle(frame):
    return frame.shuffle("x0", shuffle_method="p2p")


def train(job: Job, address: str) -> float:
    cluster = ExistingCluster(address=address, cpu_workers=2, gpu_workers=2)

    @flow(task_runner=HeteroTaskRunner(cluster))
    def soak():
        frame = shuffle.submit(read_data.submit(job.folder, files_per_partition=2))
        # So few trees find the product of x0 and x1 only by chance. That noise would hide a bug.
        matrix = make_dmatrix.submit(frame, label="label", exclude=["x1"])
        model = train_xgboost.submit(matrix, params=PARAMS, rounds=job.rounds, checkpoint_rounds=5)
        return matrix.result().num_row(), model.result()

    rows, model = soak()
    covers = set(model.booster.trees_to_dataframe().query("Node == 0").Cover)
    found = (
        {rows, *covers},
        model.booster.num_boosted_rounds(),
        len(model.history["train"]["rmse"]),
    )
    if found != ({ROWS}, job.rounds, job.rounds):
        raise RuntimeError(f"Wrong rows, rounds or length of history: {found}")
    return auc(model.booster)


def processes(client: Client) -> dict[str, int]:
    client.wait_for_workers(4, HANG_SECONDS)
    found = dict(client.run(lambda dask_worker: (dask_worker.name, os.getpid())).values())
    return found | {"scheduler": client.run_on_scheduler(os.getpid)}


def memory(client: Client) -> dict[str, float]:
    pids = processes(client)
    client.run(gc.collect)
    client.run_on_scheduler(gc.collect)
    return {
        n: psutil.Process(pids[n]).memory_info().rss / 1e6 for n in (*NEVER_KILLED, "scheduler")
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flows", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print(hardware(), flush=True)
    # Dask's own logs and profiles are capped, but at a length that 50 flows would not reach.
    os.environ["DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH"] = "50"
    rng, targets = random.Random(given.seed), Targets()
    settings = {"cpu_workers": 2, "gpu_workers": 2, "gpu_threads": 1, "visible_devices": []}

    with (
        tempfile.TemporaryDirectory() as scratch,
        prefect_server(),
        warm_cluster(**settings) as address,
        Client(address, set_as_default=False) as client,
    ):
        job = Job(generate(Path(scratch, "job"), ROWS, files=16), rounds=20)
        train(job, address)
        start = time.monotonic()
        expected = train(job, address)
        usual = time.monotonic() - start
        scores, samples, slowest, kills = [], [], 0.0, 0
        for number in range(given.flows):
            victim, delay = rng.choice(["cpu-1", "gpu-1", "gpu-1"]), rng.uniform(0, usual)
            pids = processes(client)
            killer = threading.Timer(delay, os.kill, [pids[victim], signal.SIGKILL])
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            start = time.monotonic()
            killer.start()
            scores.append(train(job, address))
            kills += killer.finished.is_set()
            killer.cancel()
            took = time.monotonic() - start
            slowest, usual = max(slowest, took), min(usual, took)
            samples.append(memory(client))
            sizes = ", ".join(f"{name} {size:.0f} MB" for name, size in samples[-1].items())
            print(f"{number + 1:3}: {victim} at {delay:.1f} s; {took:.1f} s; {sizes}", flush=True)
        faulthandler.cancel_dump_traceback_later()
        keys = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    print(f"{given.flows} flows, {kills} kills. Slowest {slowest:.1f} s; fastest {usual:.1f} s.")
    targets.at_most(
        "Worst change of AUC, in 0.001", 1e3 * max(abs(s - expected) for s in scores), 10
    )
    targets.at_most("Keys left on the scheduler", keys, 0)
    fifth = max(given.flows // 5, 1)
    for name in samples[0]:
        early, late = (
            statistics.median(sample[name] for sample in part)
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        targets.at_most(f"MB that {name} grew by, from {early:.0f}", late - early, FLAT_MB)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
