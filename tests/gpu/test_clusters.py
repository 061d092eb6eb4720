"""Starting GPU workers, checking their drivers, and `doctor --train`."""

import os
import subprocess
import sys

import pytest
from distributed import get_client
from prefect import flow, task

from prefect_hetero import HeteroError, HeteroTaskRunner, LocalMixedCluster, RMMConfig
from prefect_hetero.clusters.gpus import current_gpu, visible_gpus
from tests.clusters import gpu_of
from tests.failures.test_training_loss import submit_training
from tests.gpu.helpers import gpu_workers, run
from tests.support import wait_until
from tests.witness import log_of, this_run

pytestmark = pytest.mark.gpu


def describe():
    """Return this process's GPU, its RMM pool's share of that, and a variable of the tests."""
    from prefect_hetero.clusters.gpus import current_gpu

    if not (gpu := current_gpu()):
        return None
    import rmm

    share = rmm.mr.get_current_device_resource().pool_size() / gpu.memory
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=int(0.3 * gpu.memory))
    return gpu.uuid, round(share, 3), os.environ.get("GREETING")


@task(tags=["gpu"])
def survey():
    return [found for found in get_client().run(describe).values() if found]


def test_each_gpu_gets_its_own_share_for_rmm_and_the_workers_get_their_env(start_cluster):
    rmm, gpus = RMMConfig(pool_size=0.125, maximum_pool_size=0.25), visible_gpus()
    options = {"env": {"GREETING": "hello"}}

    @flow(task_runner=HeteroTaskRunner())
    def look(cluster):
        return sorted(survey.submit().result()), this_run()

    local = LocalMixedCluster(cpu_workers=1, rmm=rmm, gpu_worker_options=options)
    assert look(local)[0] == sorted((gpu.uuid, 0.125, "hello") for gpu in gpus)

    existing = start_cluster(gpu=min(len(gpus), 2), on_gpus=True)
    expected = sorted((gpu.uuid, 0.125, None) for gpu in gpus[:2])
    assert look(existing.block(rmm=rmm))[0] == expected
    _, run_id = look(existing.block(rmm=RMMConfig(async_alloc=True)))
    wait_until(lambda: "set up otherwise" in log_of(run_id), "a warning")


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.check_output(command, env=environment, text=True).strip()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("environment", "found"),
    [
        pytest.param({"CUDA_VISIBLE_DEVICES": "0"}, "GPU 8", id="cuda-counts-the-fastest-first"),
        pytest.param({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "GPU 6", id="by-the-bus"),
        pytest.param({"SIMULATED_MIG": "1", "CUDA_VISIBLE_DEVICES": "1"}, "MIG 4", id="mig"),
    ],
)
def test_a_process_knows_the_gpu_that_cuda_gives_it(environment, found):
    code = "from prefect_hetero.clusters.gpus import current_gpu\n"
    code += "print(current_gpu().uuid[:3], current_gpu().memory >> 30)"
    assert python(code, **environment) == found


@pytest.mark.simulated_gpu
def test_a_local_cluster_refuses_an_old_driver_before_it_starts(prefect_api, monkeypatch):
    monkeypatch.setenv("SIMULATED_CUDA", "12080")
    with pytest.raises(HeteroError, match=r"needs driver 580 .* only CUDA 12\.8.*`gpu-cu12`"):
        flow(lambda: survey.submit().result(), name="old", task_runner=HeteroTaskRunner())()


def doctor(prefect_api, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "prefect_hetero", "doctor", "--train", *arguments],
        env=os.environ | {"PREFECT_API_URL": prefect_api},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Traceback" not in done.stderr
    problems = [line for line in done.stdout.splitlines() if line.startswith("Problem")]
    assert bool(problems) == bool(done.returncode), done.stdout + done.stderr
    return done.stdout, problems


def test_doctor_trains_on_all_the_gpus_of_this_machine(prefect_api):
    output, problems = doctor(prefect_api)
    names = ", ".join(f"gpu-{index}" for index in range(len(visible_gpus())))
    assert not problems
    assert f"Trained 10 rounds on the GPU of {names}." in output
    assert output.count(f"driver {current_gpu().driver} (up to CUDA") == len(visible_gpus())


def test_doctor_names_the_worker_and_the_import_that_fail(prefect_api, start_cluster):
    def block(name):
        sys.modules[name] = None

    cluster = start_cluster(gpu=min(len(visible_gpus()), 2), on_gpus=True)
    cluster.client.run(block, "dask_cudf", workers=[gpu_workers(cluster)["gpu-0"]])
    output, (problem,) = doctor(prefect_api, "--cluster", cluster.address)
    assert "gpu-0 fails. dask_cudf gives ModuleNotFoundError" in problem
    assert "Trained" not in output


@pytest.mark.simulated_gpu
def test_a_run_and_doctor_name_a_worker_whose_gpu_is_too_old(prefect_api, start_cluster):
    cluster = start_cluster(gpu=0)
    cluster.add_worker("gpu-v100", env=gpu_of(0) | {"SIMULATED_CAPABILITY": "70"})
    message = r"gpu-v100 cannot use its GPU\..* needs compute capability 7\.5.* has 7\.0"
    with pytest.raises(HeteroError, match=message):
        run(cluster, lambda: submit_training().result())
    output, (problem,) = doctor(prefect_api, "--cluster", cluster.address)
    assert "gpu-v100 cannot use its GPU" in problem
    assert "No model is trained" in output


def test_ucx_opens_no_cuda_context_in_the_processes_that_have_no_gpu(tmp_path):
    (tmp_path / "distributed_ucxx.py").touch()
    code = f"""
import dask, sys
from prefect_hetero import LocalMixedCluster
from prefect_hetero.clusters.local.start import prepare_protocol
sys.path.append({str(tmp_path)!r})
prepare_protocol(LocalMixedCluster(protocol="ucx", enable_nvlink=True))
for name in ("tcp", "create-cuda-context", "cuda-copy", "nvlink"):
    print(dask.config.get("distributed-ucxx." + name))
"""
    assert python(code).split() == ["True", "False", "False", "False"]
