"""`Worker._instances`, which lets a thread that runs no task find its worker."""

from concurrent.futures import ThreadPoolExecutor

from distributed import LocalCluster

from prefect_hetero._compat.worker_instances import running_workers


def test_a_worker_is_found_from_any_thread_while_it_runs():
    with (
        LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster,
        ThreadPoolExecutor(1) as threads,
    ):
        worker = cluster.workers[0]
        assert worker in threads.submit(running_workers).result()
    assert worker not in running_workers()
