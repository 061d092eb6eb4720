"""An upgrade that removes a private name, or bypasses a patch, stops a run with a clear error."""

import inspect
import pkgutil
import subprocess
import sys
from importlib import import_module, metadata

import pytest
from dask._expr import SingletonExpr
from distributed import Client, LocalCluster
from distributed.protocol import pickle as dask_pickle
from distributed.utils import SyncMethodMixin

from prefect_hetero import _compat
from prefect_hetero._compat import dask_client, verify
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.client import install_patches

START_A_RUNNER = """
from prefect_hetero import HeteroTaskRunner
with HeteroTaskRunner():
    pass
"""


def assert_names_the_versions(text):
    for name in ("dask", "distributed", "prefect", "prefect-dask", "xgboost"):
        assert f"{name} {metadata.version(name)}" in text
        assert f"'{name}<" in text or f"'{name}>=" in text


def test_every_private_name_exists_in_the_installed_versions():
    for module in pkgutil.iter_modules(_compat.__path__):
        import_module(f"{_compat.__name__}.{module.name}")
    assert "distributed:Client._graph_to_futures" in verify.required


@pytest.mark.parametrize(
    "name", ["queue:Queue._gone", "queue:Gone._put", "no_such_module:name", "queue:Queue.get._put"]
)
def test_a_name_that_is_gone_is_an_error_with_the_versions(name):
    with pytest.raises(HeteroError, match="is gone") as raised:
        verify.require(name)
    assert_names_the_versions(str(raised.value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("upgrade", "problem"),
    [
        ("import dask.dataframe, dask._expr as m; del m.SingletonExpr", "SingletonExpr"),
        ("import prefect.events.worker as m; m.EventsWorker = dict", "EventsWorker._client"),
        (
            "import prefect; prefect.Task.__call__ = lambda task: task.fn()",
            "Calling a task no longer goes through",
        ),
        (
            "import prefect_dask.utils as m; m.get_dask_client = lambda: None",
            "_generate_client_kwargs is gone",
        ),
    ],
)
def test_a_runner_does_not_start_after_such_an_upgrade(upgrade, problem):
    script = f"import prefect_dask, prefect.task_engine\n{upgrade}\n{START_A_RUNNER}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last = done.stderr.strip().splitlines()[-1]
    assert last.startswith("prefect_hetero.errors.HeteroError")
    assert problem in last
    assert_names_the_versions(last)


@pytest.fixture(scope="module")
def client():
    install_patches()
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as empty,
        Client(empty, set_as_default=False) as client,
    ):
        yield client


def test_the_check_of_the_client_patches_sends_the_cluster_no_work(client):
    dask_client.check_patches(client)
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) == 0


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Client, "_graph_to_futures"),
        (SyncMethodMixin, "sync"),
        (SingletonExpr, "__new__"),
        (dask_pickle, "dumps"),
    ],
)
def test_a_client_patch_that_is_bypassed_is_an_error(client, monkeypatch, owner, name):
    # After `connect`, some have a second layer.
    monkeypatch.setattr(owner, name, inspect.unwrap(getattr(owner, name)))
    with pytest.raises(HeteroError, match="no longer") as raised:
        dask_client.check_patches(client)
    assert_names_the_versions(str(raised.value))
