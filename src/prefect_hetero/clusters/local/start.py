"""Starts and stops a local cluster: a scheduler in this process, the workers in others."""

import copy
import importlib.util
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, BinaryIO

import cloudpickle
import dask
from dask.system import CPU_COUNT
from distributed import LocalCluster
from distributed.system import MEMORY_LIMIT

from prefect_hetero.clusters import PRELOAD, SCRATCH
from prefect_hetero.clusters.adaptive.controller import AdaptiveController, StartupProblem
from prefect_hetero.clusters.adaptive.plugin import install
from prefect_hetero.clusters.adaptive.policy import PoolLimits, on_demand_workers
from prefect_hetero.clusters.base import Target, dask_log_level, quiet_dask
from prefect_hetero.clusters.gpus import RAPIDS, GPUInfo, check_builds, visible_gpus
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.local.plan import WorkerPlan, plan_workers, split_plan
from prefect_hetero.clusters.pooled import max_workers
from prefect_hetero.clusters.rpc import SchedulerRPC
from prefect_hetero.clusters.timers import slower_timers
from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.waiting import wait_until

# wait_seconds may be set very low, to refuse tasks quickly. Processes still need time to start.
_MIN_START_SECONDS = 60
_STOP_SECONDS = 10
# The fork server listens in a subfolder, and the whole path of a socket may have 107 bytes.
_LONGEST_SOCKET_FOLDER = 70
# With any of the last three, UCX opens a CUDA context.
_UCX_WITHOUT_CUDA = {"tcp": True, "create-cuda-context": False, "cuda-copy": False, "nvlink": False}
Launch = Callable[[WorkerPlan], AbstractContextManager[object]]


@contextmanager
def start_local_cluster(
    block: LocalMixedCluster, preload: Sequence[str], *, wait: bool = True
) -> Iterator[Target]:
    """Run the Block's cluster. The other arguments are those of `open_cluster`."""
    plan = plan_workers(_at_maximum(block), CPU_COUNT, MEMORY_LIMIT, gpus_for(block))
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
        "protocol": prepare_protocol(block) if plan.devices else "tcp",
    }
    with ExitStack() as stack:
        stack.enter_context(quiet_dask())
        with dask.config.set(slower_timers(dask.config.config, os.environ)):
            cluster = stack.enter_context(
                LocalCluster(**options | block.scheduler_options, n_workers=0)
            )
        seconds = max(block.wait_seconds, _MIN_START_SECONDS)
        abandoned, limits = threading.Event(), _pool_limits(block, plan)
        launch = partial(
            start_workers,
            cluster.scheduler_address,
            seconds=seconds,
            preload=preload,
            abandoned=abandoned,
        )
        cluster.sync(install, cluster.scheduler)
        pools = stack.enter_context(ExitStack())
        started = _adaptive_pools(cluster, block, plan, launch, seconds)
        # A CUDA context takes seconds, in which the run can connect and list its files.
        starter = stack.enter_context(ThreadPoolExecutor(1, "hetero-start"))
        starting = starter.submit(copy_context().run, pools.enter_context, started)
        stack.callback(abandoned.set)
        if wait:
            starting.result()
        yield Target(
            cluster,
            expect={pool: each.minimum for pool, each in limits.items()},
            on_demand=on_demand_workers(limits),
            fixed=True,
            local=True,
            rmm_applied=True,
            starting=starting,
            warnings=plan.warnings,
        )


def gpus_for(block: LocalMixedCluster) -> list[GPUInfo]:
    chosen = block.visible_devices
    gpus = visible_gpus(None if chosen is None else ",".join(map(str, chosen)))
    check_builds(gpus[: max_workers(block, "gpu")], RAPIDS)
    return gpus


def prepare_protocol(block: LocalMixedCluster) -> str:
    if importlib.util.find_spec("dask_cuda") is None:
        raise HeteroError(
            "This machine has a GPU, but dask-cuda is not installed. Install the `gpu` extra of "
            "prefect-hetero, or set CUDA_VISIBLE_DEVICES='' to work on the CPU."
        )
    if block.protocol == "ucx":
        if importlib.util.find_spec("distributed_ucxx") is None:
            raise HeteroError(
                "protocol='ucx' needs the package distributed-ucxx-cu13, or -cu12. Install it."
            )
        # For this process and the CPU workers. dask-cuda overrides it for the GPU workers.
        dask.config.set({f"distributed-ucxx.{name}": on for name, on in _UCX_WITHOUT_CUDA.items()})
    return block.protocol


@contextmanager
def start_workers(
    address: str,
    plan: WorkerPlan,
    seconds: float,
    preload: Sequence[str],
    abandoned: threading.Event | None = None,
) -> Iterator[Callable[[], bool]]:
    """Run a plan's workers, and give a function that says whether any is still running."""
    with ExitStack() as stack:
        parent = dask.config.get("temporary-directory", None)
        launchers = []
        # CPU and GPU workers get separate launchers: a process that uses CUDA must not be forked.
        specs: list[tuple[list[dict[str, Any]], dict[str, Any], list[str]]] = []
        specs += [(plan.nannies, {}, [])] if plan.nannies else []
        specs += [([], dict(options), devices) for options, devices in plan.cuda_workers()]
        for nannies, cuda, devices in specs:
            folder = tempfile.TemporaryDirectory(prefix="hetero-", dir=parent)
            # `CUDAWorker` gives its nannies an `env` and a `config` of its own, and takes neither.
            environment = _environment(
                scratch := stack.enter_context(folder), cuda.pop("config", {})
            )
            environment |= {name: str(value) for name, value in cuda.pop("env", {}).items()}
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
            # The devices' indexes are NVML's.
            environment |= (
                _fork_server_environment(nannies, scratch, preload)
                if nannies
                else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            )
            launchers.append(stack.enter_context(_launch((address, nannies, cuda), environment)))
        _wait_for_launchers([pipe for _, pipe in launchers], seconds, abandoned)
        yield lambda: any(process.poll() is None for process, _ in launchers)


def _wait_for_launchers(
    pending: list[BinaryIO], seconds: float, abandoned: threading.Event | None
) -> None:
    def is_done() -> bool:
        for pipe in select.select(pending, [], [], 0.1)[0]:
            pending.remove(pipe)
            if (status := pipe.read().decode()) != "ready":
                raise HeteroError(f"A local worker failed to start. {status or 'See its output.'}")
        return not pending or bool(abandoned and abandoned.is_set())

    wait_until(is_done, seconds, interval=0, is_quick=True)
    if pending:
        raise HeteroError(
            f"The local workers did not start within {seconds:g} s. Look at their output above, "
            "or raise wait_seconds."
        )


def _environment(scratch: str, own_config: dict[str, Any]) -> dict[str, str]:
    defaults = {"logging": {"distributed": dask_log_level()}}
    config = defaults | {name: value for name, value in dask.config.config.items() if value}
    # The flow's client sets this. A worker that inherited it would look for that client, and not
    # open its own.
    config.pop("scheduler", None)
    config = copy.deepcopy(config)
    dask.config.set(slower_timers(config, os.environ), config=config)
    dask.config.set(own_config, config=config)
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(config),
        "DASK_TEMPORARY_DIRECTORY": scratch,
        SCRATCH: scratch,
    }


def _fork_server_environment(
    nannies: list[dict[str, Any]], scratch: str, preload: Sequence[str]
) -> dict[str, str]:
    """Return the variables that have workers forked, with their imports done once for all."""
    if sys.platform != "linux" or len(os.fsencode(scratch)) > _LONGEST_SOCKET_FOLDER:
        return {}
    if any(len(each.get("env", ())) > 1 for each in nannies):
        # A variable that the user sets for a worker may need to be there before the imports.
        return {}
    early = {"PYTHONHASHSEED": 6640, **dask.config.get("distributed.nanny.pre-spawn-environ")}
    return {
        **{name: os.environ.get(name, str(v)) for name, v in early.items() if v is not None},
        "DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": "forkserver",
        PRELOAD: " ".join(preload),
    }


@contextmanager
def _launch(
    spec: object, environment: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], BinaryIO]]:
    """Run a launcher, and give the pipe on which it says whether its workers have started."""
    reader, writer = os.pipe()
    with open(reader, "rb") as status_pipe:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "prefect_hetero.clusters.launcher", str(writer)],
                stdin=subprocess.PIPE,
                pass_fds=[writer],
                env=environment,
                # Ctrl-C must reach the flow alone, which then stops its work in order.
                start_new_session=True,
            )
        finally:
            os.close(writer)
        assert process.stdin is not None
        try:
            process.stdin.write(cloudpickle.dumps(spec))
            process.stdin.flush()
            yield process, status_pipe
        finally:
            with suppress(OSError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _at_maximum(block: LocalMixedCluster) -> LocalMixedCluster:
    """Return the Block of the largest cluster that this one can become."""
    return block.model_copy(update={f"{p}_workers": max_workers(block, p) for p in ("cpu", "gpu")})


class LocalPlatform:
    """The `Platform` of this machine. A unit is one of the plan's workers."""

    def __init__(self, plan: WorkerPlan, launch: Launch) -> None:
        self._plan, self._launch = plan, launch
        self._launchers: dict[str, ExitStack] = {}

    def units(self) -> dict[str, str]:
        return {name: name.partition("-")[0] for name in self._launchers}

    def start(self, pool: str, count: int) -> None:
        names = (f"{pool}-{index}" for index in range(self._plan.counts[pool]))
        self.launch([name for name in names if name not in self._launchers][:count])

    def launch(self, names: list[str]) -> None:
        def start(workers: list[str], plan: WorkerPlan) -> None:
            launcher = ExitStack()
            launcher.enter_context(self._launch(plan))
            self._launchers.update(dict.fromkeys(workers, launcher))

        with ThreadPoolExecutor(max(len(names), 1)) as threads:
            for each in [threads.submit(start, *item) for item in split_plan(self._plan, names)]:
                each.result()

    def stop(self, unit: str) -> None:
        launcher = self._launchers.pop(unit)
        if launcher not in self._launchers.values():
            launcher.close()

    def diagnose(self, unit: str) -> StartupProblem | None:
        return None

    def close(self) -> None:
        with ExitStack() as stack:
            for launcher in set(self._launchers.values()):
                stack.push(launcher)


def _pool_limits(block: LocalMixedCluster, plan: WorkerPlan) -> dict[str, PoolLimits]:
    limits = {}
    for pool, maximum in plan.counts.items():
        minimum, resources = getattr(block, f"{pool}_workers"), getattr(block, f"{pool}_resources")
        minimum = maximum if minimum is None else minimum
        limits[pool] = PoolLimits.of(pool, minimum, maximum, resources, block.cpu_threads)
    return limits


@contextmanager
def _adaptive_pools(
    cluster: LocalCluster,
    block: LocalMixedCluster,
    plan: WorkerPlan,
    launch: Launch,
    seconds: float,
) -> Iterator[None]:
    """Start each pool's minimum, and scale it from then on. The plan is for the maximum size."""
    limits = _pool_limits(block, plan)
    with ExitStack() as stack:
        # The scheduler of a Kubernetes or EC2 cluster has no local workers, and the flow scales it.
        if any(plan.counts.values()):
            units = LocalPlatform(plan, launch)
            stack.callback(units.close)
            units.launch([f"{p}-{i}" for p, each in limits.items() for i in range(each.minimum)])
            scheduler = stack.enter_context(
                SchedulerRPC(cluster.scheduler_address, cluster.security)
            )
            controller = AdaptiveController(
                scheduler, units, limits, block.scale_down_seconds, seconds
            )
            controller.start_minimum()
            stack.enter_context(controller.running())
        yield
