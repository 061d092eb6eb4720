"""The control for memory: the flow's steps in plain Dask, on a cluster without our plugins."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask.dataframe as dd
import psutil
import xgboost.dask
from distributed import Client, SubprocessCluster

from benchmarks.soak.bystander import Bystander


@contextmanager
def plain_cluster() -> Iterator[Client]:
    """Start two workers, on which a plain client is at work as it is beside the flows."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        SubprocessCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
        Bystander(cluster.scheduler_address),
    ):
        yield client


def plain_job(
    client: Client, source: str, output: str, features: list[str], params: Any, rounds: int
) -> None:
    with client.as_current():
        frame = dd.read_parquet(source).shuffle("id", shuffle_method="p2p").persist()
        train, _ = frame.random_split([0.8, 0.2], random_state=0)
        train = train.persist()
        matrix = xgboost.dask.DaskQuantileDMatrix(
            client, train[features], train.label, weight=train.weight, max_bin=params["max_bin"]
        )
        model = xgboost.dask.train(client, params, matrix, rounds)
        scores = xgboost.dask.inplace_predict(client, model, frame[features])
        scores.to_frame("prediction").to_parquet(output)


def memory(client: Client) -> dict[str, float]:
    """Return the MB that the scheduler and each worker of a local cluster use."""

    def collect() -> int:
        gc.collect()
        return os.getpid()

    pids = dict(client.run(lambda dask_worker: (str(dask_worker.name), collect())).values())
    pids["scheduler"] = client.run_on_scheduler(collect)
    return {name: psutil.Process(pid).memory_info().rss / 1e6 for name, pid in pids.items()}
