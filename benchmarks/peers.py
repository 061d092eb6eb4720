"""The other ways to run the job. Each uses a quantile matrix, float32 and all the cores."""

import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pyarrow.parquet as pq
import xgboost
import xgboost.dask
from dask.system import CPU_COUNT
from distributed import Client, wait, worker_client
from prefect import flow, task
from prefect_dask import DaskTaskRunner

from benchmarks.job import FEATURES, Job
from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.data.devices import moved


def in_one_process(job: Job) -> xgboost.Booster:
    files = sorted(Path(job.folder).iterdir())
    edges = [0, *accumulate(pq.read_metadata(file).num_rows for file in files)]
    x, y = np.empty((edges[-1], len(FEATURES)), "float32"), np.empty(edges[-1], "float32")

    def read(file: Path, start: int, stop: int) -> None:
        table = pq.ParquetFile(file).read(use_threads=False)
        x[start:stop] = np.array([table[name].to_numpy() for name in FEATURES]).T
        y[start:stop] = table["label"].to_numpy()

    with ThreadPoolExecutor(CPU_COUNT) as threads:
        list(threads.map(read, files, edges, edges[1:]))
    matrix = xgboost.QuantileDMatrix(moved(x, bool(current_gpu())), moved(y, bool(current_gpu())))
    return xgboost.train(job.params, matrix, job.rounds)


def wired_by_hand(job: Job, address: str) -> xgboost.Booster:
    @task
    def read_and_train() -> xgboost.Booster:
        with worker_client() as client:
            frame = client.persist(dd.read_parquet(job.folder), workers=_pool(client, gpu=False))
            wait(frame)
            if current_gpu():
                import dask_cudf  # noqa: F401

                frame = frame.to_backend("cudf")
            return _train_on_gpu_pool(client, frame, job)

    @flow(task_runner=DaskTaskRunner(address=address))
    def by_hand() -> xgboost.Booster:
        # Even a lazy cuDF frame can be made only where there is a GPU.
        with dask.annotate(resources={"GPU": 1} if current_gpu() else {}):
            return read_and_train.submit().result()

    return by_hand()


def with_dask_cudf(job: Job, address: str) -> xgboost.Booster:
    import dask_cudf

    with Client(address) as client:
        # Even the lazy read may run a task, to find the columns.
        with _only_on(_pool(client, gpu=True)):
            frame = dask_cudf.read_parquet(job.folder, blocksize=None)
        return _train_on_gpu_pool(client, frame, job)


@contextmanager
def _only_on(workers: list[str]) -> Iterator[None]:
    """Place the work that is submitted in this context."""
    with dask.annotate(workers=workers), warnings.catch_warnings():
        # The warning is about a dataframe's lazy steps, which we place when persisting them.
        warnings.filterwarnings("ignore", "Dask annotations")
        yield


def _pool(client: Client, gpu: bool) -> list[str]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [at for at, worker in workers.items() if ("GPU" in worker["resources"]) == gpu]


def _train_on_gpu_pool(client: Client, frame: Any, job: Job) -> xgboost.Booster:
    gpus = _pool(client, gpu=True)
    frame = client.persist(frame, workers=gpus)
    x, y = client.persist([frame[FEATURES], frame["label"]], workers=gpus)
    wait([x, y])
    # The matrix persists its own parts. An idle CPU worker would steal some, and then train too.
    with _only_on(gpus):
        matrix = xgboost.dask.DaskQuantileDMatrix(client, x, y)
    if cpu_workers := matrix.worker_map.keys() - set(gpus):
        raise RuntimeError(f"The CPU workers {cpu_workers} hold parts of the matrix.")
    return xgboost.dask.train(client, job.params, matrix, job.rounds)["booster"]


@contextmanager
def warm_ray() -> Iterator[Callable[[Job], xgboost.Booster]]:
    """Start Ray on loopback, and yield a function that runs the job with Ray Data and Ray Train."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray
    import ray.train
    from ray.train.xgboost import XGBoostTrainer

    def loop(config: dict[str, Any]) -> None:
        rows = ray.train.get_dataset_shard("train").materialize().to_pandas()
        matrix = xgboost.QuantileDMatrix(rows[config["features"]], rows["label"], nthread=CPU_COUNT)
        params = config["params"] | {"nthread": CPU_COUNT}
        xgboost.train(params, matrix, config["rounds"]).save_model(config["file"])

    def run(job: Job) -> xgboost.Booster:
        config = {"features": FEATURES, "params": job.params, "rounds": job.rounds}
        XGBoostTrainer(
            loop,
            train_loop_config=config | {"file": f"{scratch}/model.ubj"},
            scaling_config=ray.train.ScalingConfig(resources_per_worker={"CPU": CPU_COUNT}),
            run_config=ray.train.RunConfig(storage_path=scratch),
            datasets={"train": ray.data.read_parquet(job.folder)},
        ).fit()
        return xgboost.Booster(model_file=f"{scratch}/model.ubj")

    with tempfile.TemporaryDirectory() as scratch:
        # Without this file Ray asks the clouds' metadata services where it runs, whatever is set.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        home, os.environ["HOME"] = os.environ.get("HOME", ""), scratch
        try:
            # The trainer reserves its cores while the readers still need them.
            quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
            ray.init(num_cpus=2 * CPU_COUNT, include_dashboard=False, **quiet)
        finally:
            os.environ["HOME"] = home
        ray.data.DataContext.get_current().enable_progress_bars = False
        for name in ("ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.ERROR)
        try:
            yield run
        finally:
            ray.shutdown()
