import os

import pynvml
import pytest

from prefect_hetero.clusters.gpus import visible_gpus
from tests.clusters import ProcessCluster


@pytest.fixture(scope="package")
def gpus(prefect_api, tmp_path_factory):
    """A CPU worker, and dask-cuda workers on up to two GPUs. Tests leave them whole."""
    count = min(len(visible_gpus()), 2)
    if not count:
        pytest.skip("this machine has no GPU; `make test-gpu` simulates two")
    with ProcessCluster(tmp_path_factory.mktemp("gpus"), gpu=count, on_gpus=True) as running:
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
