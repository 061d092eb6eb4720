"""Opens the Dask client that all tasks of a worker share."""

import threading
import weakref

from distributed import Worker, get_client, get_worker

from prefect_hetero._compat.dask_comms import allow_stall
from prefect_hetero.placement.calls import STALL_SECONDS

_opened: weakref.WeakSet[Worker] = weakref.WeakSet()
_lock = threading.Lock()


def open_worker_client() -> None:
    """Do so before a task needs it. Dask would fail that task if the scheduler was busy then."""
    worker = get_worker()
    with _lock:
        if worker in _opened:
            return
        client = get_client(timeout=STALL_SECONDS)
        # The client also connects to other workers, and must notice soon that one has died.
        client.rpc.timeout = worker.rpc.timeout
        for stream in (client.scheduler_comm, worker.batched_stream):
            allow_stall(getattr(stream, "comm", None), STALL_SECONDS)
        _opened.add(worker)
