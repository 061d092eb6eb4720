"""What the Blocks accept, and what they decide for a given machine. No cluster is needed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from prefect_hetero import ExistingCluster, HeteroError, LocalMixedCluster, RMMConfig
from prefect_hetero.clusters.gpus import GPUInfo
from prefect_hetero.clusters.local.plan import plan_workers
from prefect_hetero.clusters.rmm import in_bytes
from prefect_hetero.clusters.rmm_setup import reason_to_skip

GB = 10**9
GPUS = [GPUInfo(str(n), "H100", 80 * GB, 80 * GB) for n in range(2)]


def plan(gpus=GPUS, **settings):
    return plan_workers(LocalMixedCluster(**settings), 16, 128 * GB, gpus)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (RMMConfig, {"async_alloc": True, "managed_memory": True}, "exclude each other"),
        (RMMConfig, {"async_alloc": True, "pool_size": "1GB"}, "sizes its own pool"),
        (RMMConfig, {"release_threshold": "1GB"}, "needs async_alloc"),
        (RMMConfig, {"maximum_pool_size": "1GB"}, "alone limits nothing"),
        (RMMConfig, {"pool_size": "2GB", "maximum_pool_size": "1GB"}, "must not exceed"),
        (RMMConfig, {"pool_size": 0.6, "maximum_pool_size": "0.5"}, "must not exceed"),
        (RMMConfig, {"pool_size": 1}, "means 1 bytes"),
        (RMMConfig, {"pool_size": 1.5}, "means 1.5 bytes"),
        (RMMConfig, {"pool_size": "-1GB"}, "bytes"),
        (RMMConfig, {"pool_size": "plenty"}, "not a size"),
        (RMMConfig, {"pool_size": True}, "not a size"),
        (RMMConfig, {"poolsize": "1GB"}, "Did you mean 'pool_size'"),
        (ExistingCluster, {}, "either address or scheduler_file"),
        (ExistingCluster, {"address": "a:1", "scheduler_file": "f"}, "not both"),
        (ExistingCluster, {"address": "tls://a:1", "tls_key_file": "k"}, "needs both"),
        (ExistingCluster, {"address": "a:1", "wait_seconds": -1}, "greater than or equal"),
        (ExistingCluster, {"address": "a:1", "tag_resources": {"t": {"A": 0}}}, "above zero"),
        (LocalMixedCluster, {"cpu_workers": 0, "gpu_workers": 0}, "needs a worker"),
        (LocalMixedCluster, {"require_gpu": True, "gpu_workers": 0}, "no GPU"),
        (LocalMixedCluster, {"enable_nvlink": True}, "needs protocol='ucx'"),
        (LocalMixedCluster, {"cpu_resources": {"GPU": 1}}, "is a GPU worker"),
        (LocalMixedCluster, {"cpu_memory_limit": "lots"}, "lots"),
        (
            LocalMixedCluster,
            {"enable_nvlink": True, "protocol": "ucx", "rmm": {"managed_memory": True}},
            "exclude each other",
        ),
    ],
)
def test_what_would_be_refused_or_ignored_later_is_refused_now(kind, settings, message):
    with pytest.raises(ValidationError, match=message):
        kind(**settings)


@given(st.floats(0.001, 1), st.integers(1, 200))
def test_a_size_means_the_same_as_text_and_as_a_number(fraction, gigabytes):
    gpu = gigabytes * GB
    assert in_bytes(str(fraction), gpu) == in_bytes(fraction, gpu) == int(fraction * gpu)
    assert in_bytes(f"{gigabytes}GB", 1) == in_bytes(gpu, 1) == in_bytes(str(gpu), 1) == gpu


def test_the_defaults_fill_the_machine():
    assert plan().counts == {"cpu": 16, "gpu": 2}
    assert plan(cpu_threads=4).counts == {"cpu": 4, "gpu": 2}
    laptop = plan(gpus=[])
    assert (laptop.counts["gpu"], laptop.cuda_worker) == (1, {})
    assert laptop.nannies[-1]["resources"] == {"GPU": 1}


def test_gpu_settings_reach_the_gpu_workers_and_no_other():
    made = plan(
        cpu_workers=3,
        gpu_workers=1,
        rmm=RMMConfig(pool_size="10GB", maximum_pool_size=0.5),
        protocol="ucx",
        enable_nvlink=True,
        device_memory_limit="60GB",
        enable_cudf_spill=True,
    )
    expected = {
        "rmm_pool_size": "10GB",
        "rmm_maximum_pool_size": 0.5,
        "enable_nvlink": True,
        "device_memory_limit": "60GB",
        "enable_cudf_spill": True,
        "resources": "GPU=1",
    }
    assert expected.items() <= made.cuda_worker.items()
    assert (made.devices, len(made.nannies), made.warnings) == (["0"], 3, ())
    for nanny in made.nannies:
        assert nanny["env"] == {"CUDA_VISIBLE_DEVICES": ""}
        assert not [name for name in nanny if name.startswith("rmm")]


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        (GPUS, {"rmm": RMMConfig(pool_size="100GB")}, r"100GB .* the GPU has 74.51 GiB"),
        (GPUS, {"rmm": RMMConfig(pool_size="50GB", maximum_pool_size=0.5)}, "must not exceed"),
        (GPUS, {"gpu_workers": 3}, "2 GPU"),
        (GPUS[:1], {"visible_devices": [0, 7]}, "only 1 of them"),
        ([], {"require_gpu": True}, "no GPU is visible"),
    ],
)
def test_what_the_machine_cannot_give_is_an_error(gpus, settings, message):
    with pytest.raises(HeteroError, match=message):
        plan(gpus, **settings)


@pytest.mark.parametrize("size", [0.9, "72GB"])
def test_a_pool_that_would_starve_xgboost_is_warned_of(size):
    [warning] = plan(rmm=RMMConfig(pool_size=size)).warnings
    assert "90% of the GPU" in warning


@pytest.mark.parametrize(
    ("current", "busy", "expected"),
    [
        pytest.param({}, False, None, id="idle-and-unconfigured"),
        pytest.param({}, True, "running work", id="busy"),
        pytest.param({"rmm_pool_size": 20 * GB}, True, "", id="the-same-in-bytes"),
        pytest.param({"rmm_async": True}, False, "set up otherwise", id="different"),
    ],
)
def test_only_an_idle_unconfigured_worker_gets_our_rmm_settings(current, busy, expected):
    reason = reason_to_skip({"rmm_pool_size": 0.25}, current, busy, 80 * GB)
    assert expected in reason if expected else reason == expected
