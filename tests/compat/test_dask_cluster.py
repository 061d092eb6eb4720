from concurrent.futures import ThreadPoolExecutor

from distributed import Client, LocalCluster, WorkerPlugin

from prefect_hetero._compat.dask_cluster import drop_events, running_workers, worker_plugin_names


def in_process_cluster():
    return LocalCluster(n_workers=1, processes=False, dashboard_address="127.0.0.1:0")


def test_a_worker_is_found_from_any_thread_while_it_runs():
    with in_process_cluster() as cluster, ThreadPoolExecutor(1) as threads:
        worker = cluster.workers[0]
        assert worker in threads.submit(running_workers).result()
    assert worker not in running_workers()


def test_a_registered_plugin_is_listed():
    with in_process_cluster() as cluster, Client(cluster, set_as_default=False) as client:
        client.register_plugin(WorkerPlugin(), name="example")
        (names,) = worker_plugin_names(client).values()
    assert "example" in names


def test_the_events_of_a_topic_can_be_dropped():
    with in_process_cluster() as cluster, Client(cluster, set_as_default=False) as client:
        client.log_event("example", 1)
        assert "example" in client.get_events()
        drop_events(cluster.scheduler, "example")
        assert "example" not in client.get_events()
