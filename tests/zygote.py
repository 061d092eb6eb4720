"""Starts `dask` commands in a tenth of a second, by forking a process that has imported it all.

A new interpreter needs seconds for that, and the tests start about a hundred.
"""

import atexit
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module

import psutil

_PRELOADED = [
    "dask.cli",
    "distributed.cli.dask_scheduler",
    "distributed.cli.dask_worker",
    "prefect_hetero.execution.remote",
    "prefect_hetero.data.reading",
    "prefect_hetero.data.writing",
    "prefect_hetero.inference.prediction",
    "prefect_hetero.training.xgboost.train",
]
_lock = threading.Lock()


def fork_dask(arguments, cwd, environment, log):
    """Run `dask ARGUMENTS` in a session of its own, and return the process."""
    with _lock:
        zygote = _zygote()
        request = json.dumps([arguments, str(cwd), environment, str(log)])
        print(request, file=zygote.stdin, flush=True)
        return psutil.Process(int(zygote.stdout.readline()))


@functools.cache
def _zygote():
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536"},
        text=True,
        # So that it outlives a signal to the tests' group, and can clean up.
        start_new_session=True,
    )
    atexit.register(process.communicate)
    return process


def _serve():
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        ready, tell = os.pipe()
        if not (pid := os.fork()):
            os.setsid()
            os.close(ready)
            os.close(tell)
            return json.loads(line)
        os.close(tell)
        os.read(ready, 1)
        os.close(ready)
        print(pid, flush=True)
    # The tests have ended, perhaps killed before they could clean up.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    sys.exit()


def _become(arguments, cwd, environment, log):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output := os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
    os.dup2(output, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["dask", *arguments]
    sys.path.insert(0, cwd)
    import_module("dask.cli").run_cli()


if __name__ == "__main__":
    _become(*_serve())
