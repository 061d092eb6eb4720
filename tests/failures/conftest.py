import pytest


@pytest.fixture
def cluster(cluster):
    """The shared cluster, without what other tests have themselves left on it."""

    def clear(dask_scheduler):
        dask_scheduler.extensions["events"]._events.clear()
        # Clients that left before our plugin was there, such as that of `doctor`.
        topics = dask_scheduler._broker._topics
        for name in [name for name in topics if "Hetero" in name]:
            del topics[name]

    cluster.client.run_on_scheduler(clear)
    return cluster
