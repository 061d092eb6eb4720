"""Data, tasks and checks that the failure tests share."""

import os
import signal
from contextlib import suppress

import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import task

from tests.support import wait_until

PARAMS = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.1, "eval_metric": "logloss"}


def table(seed=0, rows=4000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde"))
    return frame.assign(y=(frame.a * frame.b + frame.c + rng.normal(size=rows) / 2 > 0).astype(int))


@task
def rows(seed=0, count=4000):
    return dd.from_pandas(table(seed, count), npartitions=4)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def first_time(marker):
    """Return true for the first caller alone, in whatever process."""
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        return True
    return False


def leftovers(cluster):
    """Name all that the scheduler and the workers hold on behalf of any run."""

    def on_scheduler(dask_scheduler):
        extensions = dask_scheduler.extensions
        ours = dask_scheduler.plugins["prefect-hetero"]
        found = {
            "keys": dask_scheduler.tasks,
            "locks": [name for name, held in extensions["semaphores"].leases.items() if held],
            "multi-locks": [name for name, held in extensions["multi_locks"].locks.items() if held],
            "events": extensions["events"]._events,
            "clients": [name for name in dask_scheduler.clients if "hetero" in name.lower()],
            "logs": [name for name in dask_scheduler.get_events() if "Hetero" in name],
            "runs": ours._runs,
            "stored runs": dask_scheduler.plugins["prefect-hetero-run-store"]._runs,
            "leases": ours._dispatcher.leases,
            "busy": [
                w.name for w in dask_scheduler.workers.values() if any(w.used_resources.values())
            ],
        }
        return {kind: list(map(str, names)) for kind, names in found.items() if names}

    held = cluster.client.run(
        lambda dask_worker: [*dask_worker.state.tasks, *dask_worker.active_keys], on_error="ignore"
    )
    return cluster.client.run_on_scheduler(on_scheduler) | {at: k for at, k in held.items() if k}


def forget_earlier_tests(cluster):
    """Remove what earlier tests themselves left on the shared cluster."""

    def clear(dask_scheduler):
        dask_scheduler.extensions["events"]._events.clear()
        # Clients that left before our plugin was there, such as that of `doctor`.
        topics = dask_scheduler._broker._topics
        for name in [name for name in topics if "Hetero" in name]:
            del topics[name]

    cluster.client.run_on_scheduler(clear)


def assert_clean(cluster):
    with suppress(AssertionError):
        wait_until(lambda: not leftovers(cluster), "the cluster to be clean", 20)
    assert not (left := leftovers(cluster)), left
