import gc

import pytest


@pytest.fixture
def cluster(cluster):
    """The shared cluster, without what other tests have themselves left on it."""
    gc.collect()
    cluster.client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.extensions["events"]._events.clear()
    )
    return cluster
