"""The other ways to run the job. Each uses a quantile matrix, float32 and all the cores."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from operator import getitem
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import pyarrow.parquet as pq
import xgboost
import xgboost.dask
from dask.system import CPU_COUNT
from distributed import Client, wait, worker_client
from prefect import flow, task
from prefect_dask import DaskTaskRunner
from toolz import partition_all

from benchmarks.job import FEATURES, Job
from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.data.devices import arrays_for, moved, put

# The features and the labels, as float32 arrays.
Rows = tuple[Any, Any]


def files_in(folder: str) -> list[Path]:
    return sorted(Path(folder).iterdir())


def read_rows(files: Sequence[Path], threads: int = CPU_COUNT) -> Rows:
    edges = [0, *accumulate(pq.read_metadata(file).num_rows for file in files)]
    x, y = np.empty((edges[-1], len(FEATURES)), "float32"), np.empty(edges[-1], "float32")

    def read(file: Path, start: int, stop: int) -> None:
        table = pq.ParquetFile(file).read(use_threads=False)
        x[start:stop] = np.array([table[name].to_numpy() for name in FEATURES]).T
        y[start:stop] = table["label"].to_numpy()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, files, edges, edges[1:]))
    return x, y


def on_device(rows: Rows) -> Rows:
    on_gpu = bool(current_gpu())
    return moved(rows[0], on_gpu), moved(rows[1], on_gpu)


def binned(folder: str, ref: xgboost.DMatrix | None = None) -> xgboost.QuantileDMatrix:
    return xgboost.QuantileDMatrix(*on_device(read_rows(files_in(folder))), ref=ref)


def in_one_process(job: Job) -> xgboost.Booster:
    return xgboost.train(job.params, binned(job.folder), job.rounds)


def wired_by_hand(job: Job, address: str) -> xgboost.Booster:
    """Read float32 arrays on the CPU workers, and join them into one part on the GPU worker."""

    @task
    def read_and_train() -> xgboost.Booster:
        with worker_client() as client:
            files, cpus = files_in(job.folder), _pool(client, gpu=False)
            groups = list(partition_all(-(-len(files) // (4 * len(cpus))), files))
            parts = client.map(read_rows, groups, threads=1, workers=cpus, pure=False)
            on_gpu = {"workers": _pool(client, gpu=True), "pure": False}
            joined = client.submit(_join, parts, **on_gpu)
            del parts
            rows = client.submit(lambda both: len(both[1]), joined, **on_gpu).result()
            x, y = (
                da.from_delayed(
                    client.submit(getitem, joined, index, **on_gpu),
                    shape,
                    meta=arrays_for(bool(current_gpu())).empty((0,) * len(shape), "float32"),
                )
                for index, shape in enumerate([(rows, len(FEATURES)), (rows,)])
            )
            return _train_on_gpu_pool(client, x, y, job)

    @flow(task_runner=DaskTaskRunner(address=address))
    def by_hand() -> xgboost.Booster:
        # Even a lazy CuPy array can be made only where there is a GPU.
        with dask.annotate(resources={"GPU": 1} if current_gpu() else {}):
            return read_and_train.submit().result()

    return by_hand()


def _join(parts: Sequence[Rows]) -> Rows:
    xp, edges = arrays_for(bool(current_gpu())), [0, *accumulate(len(y) for _, y in parts)]
    x, y = xp.empty((edges[-1], len(FEATURES)), "float32"), xp.empty(edges[-1], "float32")
    for part, start, stop in zip(parts, edges, edges[1:], strict=False):
        put(x, slice(start, stop), part[0])
        put(y, slice(start, stop), part[1])
    return x, y


def with_dask_cudf(job: Job, address: str) -> xgboost.Booster:
    import dask_cudf

    with Client(address) as client:
        # Even the lazy read may run a task, to find the columns.
        with _only_on(gpus := _pool(client, gpu=True)):
            frame = dask_cudf.read_parquet(job.folder, blocksize=None)
        frame = client.persist(frame, workers=gpus)
        x, y = client.persist([frame[FEATURES], frame["label"]], workers=gpus)
        wait([x, y])
        return _train_on_gpu_pool(client, x, y, job)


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


def _train_on_gpu_pool(client: Client, x: Any, y: Any, job: Job) -> xgboost.Booster:
    gpus = _pool(client, gpu=True)
    # The matrix persists its own parts. An idle CPU worker would steal some, and then train too.
    with _only_on(gpus):
        matrix = xgboost.dask.DaskQuantileDMatrix(client, x, y)
    if cpu_workers := matrix.worker_map.keys() - set(gpus):
        raise RuntimeError(f"The CPU workers {cpu_workers} hold parts of the matrix.")
    return xgboost.dask.train(client, job.params, matrix, job.rounds)["booster"]
