"""Starts and stops a local cluster: a scheduler in this process, the workers in others."""

import importlib.util
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import cloudpickle
import dask
from dask.system import CPU_COUNT
from distributed import LocalCluster
from distributed.system import MEMORY_LIMIT

from prefect_hetero.clusters.base import Target
from prefect_hetero.clusters.cards import visible_cards
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.local_plan import Plan, plan_workers
from prefect_hetero.clusters.quiet import dask_log_level, quiet_dask
from prefect_hetero.errors import HeteroError

# wait_seconds may be set very low, to refuse tasks quickly. Processes still need time to start.
_LEAST_START_SECONDS = 60
_STOP_SECONDS = 10


@contextmanager
def start_local_cluster(block: LocalMixedCluster) -> Iterator[Target]:
    chosen = None if block.visible_devices is None else ",".join(map(str, block.visible_devices))
    plan = plan_workers(block, CPU_COUNT, MEMORY_LIMIT, visible_cards(chosen))
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
        "protocol": _prepare_protocol(block) if plan.devices else "tcp",
    }
    with ExitStack() as stack:
        stack.enter_context(quiet_dask())
        cluster = stack.enter_context(
            LocalCluster(**options | block.scheduler_options, n_workers=0)
        )
        seconds = max(block.wait_seconds, _LEAST_START_SECONDS)
        stack.enter_context(_workers(cluster.scheduler_address, plan, seconds))
        yield Target(
            cluster,
            expect=plan.counts,
            fixed=True,
            local=True,
            rmm_applied=True,
            warnings=plan.warnings,
        )


def _prepare_protocol(block: LocalMixedCluster) -> str:
    if importlib.util.find_spec("dask_cuda") is None:
        raise HeteroError(
            "This machine has a GPU, but dask-cuda is not installed. Install the `gpu` extra of "
            "prefect-hetero, or set CUDA_VISIBLE_DEVICES='' to work on the CPU."
        )
    if block.protocol == "ucx":
        if importlib.util.find_spec("distributed_ucxx") is None:
            raise HeteroError("protocol='ucx' needs the package distributed-ucxx-cu13. Install it.")
        from dask_cuda.initialize import initialize

        initialize(
            create_cuda_context=False, enable_tcp_over_ucx=True, enable_nvlink=block.enable_nvlink
        )
    return block.protocol


@contextmanager
def _workers(address: str, plan: Plan, seconds: float) -> Iterator[None]:
    reader, writer = os.pipe()
    with open(reader, "rb") as verdicts, tempfile.TemporaryDirectory(prefix="hetero-") as scratch:
        defaults = {"temporary-directory": scratch, "logging": {"distributed": dask_log_level()}}
        config = defaults | {name: value for name, value in dask.config.config.items() if value}
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(config),
            "CUDA_VISIBLE_DEVICES": ",".join(plan.devices),
        }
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
            process.stdin.write(cloudpickle.dumps((address, plan.nannies, plan.cuda_worker)))
            process.stdin.flush()
            if not select.select([verdicts], [], [], seconds)[0]:
                raise HeteroError(
                    f"The local workers did not start within {seconds:g} s. Look at their output "
                    "above, or raise wait_seconds."
                )
            if (verdict := verdicts.read().decode()) != "ready":
                raise HeteroError(f"A local worker failed to start. {verdict or 'See its output.'}")
            yield
        finally:
            with suppress(OSError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
