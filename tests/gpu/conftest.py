import os

import pynvml
import pytest
from prefect import task

from prefect_hetero.clusters.gpus import visible_gpus
from tests.clusters import ProcessCluster
from tests.gpu.helpers import run


@pytest.fixture(scope="package")
def gpus(prefect_api, tmp_path_factory):
    """A CPU worker, and dask-cuda workers on up to two GPUs. Tests leave them whole."""
    count = min(len(visible_gpus()), 2)
    if not count:
        pytest.skip("this machine has no GPU; `make test-gpu` simulates two")
    with ProcessCluster(tmp_path_factory.mktemp("gpus"), gpu=count, on_gpus=True) as running:
        # Our plugin also clears up after clients that only look, such as that of `doctor`.
        run(running, lambda: task(lambda: None, name="first").submit().result())
        yield running


@pytest.fixture
def two_gpus():
    if len(visible_gpus()) < 2:
        pytest.skip("this needs two GPUs")


@pytest.fixture(autouse=True)
def _the_flow_stays_off_the_gpus():
    """This process is the flow's, and on a local cluster also the scheduler's."""
    yield
    for gpu in visible_gpus():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        users = [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
        assert os.getpid() not in users
