"""`Worker._instances` still leads to a worker's plugins."""

from distributed import Client, WorkerPlugin

from prefect_hetero._compat.worker_plugins import worker_plugin_names


def test_a_registered_plugin_is_listed():
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, protocol="tcp", set_as_default=False, **options) as client:
        client.register_plugin(WorkerPlugin(), name="example")
        (names,) = worker_plugin_names(client).values()
    assert "example" in names
