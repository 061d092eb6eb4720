"""Real Dask clusters for tests: a scheduler and workers, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from distributed import Client

from prefect_hetero import ExistingCluster, HeteroTaskRunner
from prefect_hetero.clusters.gpus import visible_gpus
from tests.support import wait_until
from tests.zygote import fork_dask

_LOOPBACK = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def gpu_of(number):
    """Return the environment in which a process sees just this GPU."""
    return {"CUDA_VISIBLE_DEVICES": visible_gpus()[number].uuid}


class ProcessCluster:
    """Started with Dask's own commands, as users do. It shares no folder or settings with the flow.

    Workers are named `cpu-0`, `gpu-0` and so on. A GPU worker is one with the resource. With
    `on_gpus=True` it is dask-cuda's, and sees the GPU of its number. No other process sees any.
    With `fresh=True`, or `env` for a worker, a process is a new interpreter, which takes seconds.
    Otherwise it is forked with its imports done.
    """

    def __init__(
        self, folder, cpu=1, gpu=1, scheduler_args=(), security=None, on_gpus=False, fresh=False
    ):
        self.folder = Path(folder)
        self.processes = {}
        self.scheduler_file = self.folder / "scheduler.json"
        self._fresh = fresh
        self.client = None
        try:
            arguments = ["--host", "127.0.0.1", "--port", "0", *scheduler_args]
            self._spawn(
                "scheduler", ["scheduler", *arguments, "--scheduler-file", self.scheduler_file]
            )
            self.address = wait_until(self._read_address, "the scheduler")
            self.client = Client(self.address, set_as_default=False, security=security)
            names = [f"cpu-{i}" for i in range(cpu)] + [f"gpu-{i}" for i in range(gpu)]
            for name in names:
                if on_gpus and name.startswith("gpu"):
                    self.add_cuda_worker(name, gpu_of(int(name[4:])), wait=False)
                else:
                    self.add_worker(name, wait=False)
            self.wait_for(*names)
        except BaseException:
            self.close()
            raise

    def add_worker(
        self, name, *args, resources=None, cwd=None, env=None, host="127.0.0.1", wait=True
    ):
        """Start a single-threaded worker with no nanny: once killed, it stays dead."""
        resources = resources or ("GPU=1" if name.startswith("gpu") else "")
        arguments = ["worker", self.address, "--name", name, "--host", host, "--nthreads", "1"]
        arguments += ["--no-nanny", "--memory-limit", "4GB", "--local-directory", self.folder]
        arguments += ["--resources", resources] * bool(resources)
        self._spawn(name, [*arguments, *args], cwd, env)
        if wait:
            self.wait_for(name)

    def add_cuda_worker(self, name, environment, *args, wait=True):
        """Start dask-cuda's worker, whose nanny starts it again if it dies."""
        arguments = ["cuda", "worker", self.address, "--name", name, "--host", "127.0.0.1"]
        arguments += ["--memory-limit", "4GB", "--local-directory", self.folder]
        self._spawn(name, [*arguments, *args], env=environment)
        if wait:
            self.wait_for(name)

    def wait_for(self, *names):
        wait_until(lambda: set(names) <= set(self.workers().values()), f"the workers {names}")

    def workers(self):
        """Return the workers' names by address."""
        info = self.client.sync(self.client.scheduler.identity, n_workers=-1)
        return {address: worker["name"] for address, worker in info["workers"].items()}

    def signal(self, name, number):
        self.processes[name].send_signal(number)

    def kill(self, name):
        process = self.processes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def block(self, **settings):
        return ExistingCluster(address=self.address, **settings)

    def runner(self, **settings):
        return HeteroTaskRunner(self.block(**settings))

    def keys(self):
        return self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def close(self):
        if self.client:
            with suppress(OSError):
                self.client.close(timeout=2)
        for name in list(self.processes):
            self.kill(name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _read_address(self):
        with suppress(OSError, ValueError):
            return json.loads(self.scheduler_file.read_text())["address"]

    def _spawn(self, name, arguments, cwd=None, env=None):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment |= env or {}
        self.folder.mkdir(exist_ok=True)
        arguments, cwd = [*map(str, arguments), *_LOOPBACK], cwd or self.folder
        log_file = self.folder / f"{name}.log"
        if not (self._fresh or env):
            self.processes[name] = fork_dask(arguments, cwd, environment, log_file)
            return
        with open(log_file, "ab") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments],
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
