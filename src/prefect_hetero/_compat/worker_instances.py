"""The Dask workers of this process.

`get_worker` works only in a thread that runs a task. Other threads, such as those of PyArrow and
fsspec, can find their worker only through the private `Worker._instances`.
"""

from distributed import Worker


def running_workers() -> list[Worker]:
    return [worker for worker in Worker._instances if worker.status.name == "running"]
