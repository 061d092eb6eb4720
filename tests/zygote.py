"""Starts `dask` commands in a tenth of a second, by forking a process whose imports are done.

A new interpreter needs seconds for the imports, and the tests start about a hundred.
"""

import atexit
import functools
import gc
import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module

import psutil

_lock = threading.Lock()


def fork_dask(arguments, cwd, environment, log):
    """Run `dask ARGUMENTS` in a session of its own, and return the process."""
    with _lock:
        zygote = _zygote()
        request = json.dumps([arguments, str(cwd), environment, str(log)])
        print(request, file=zygote.stdin, flush=True)
        pid = zygote.stdout.readline()
    assert pid, "The zygote process has exited. Its traceback is in the captured stderr."
    return psutil.Process(int(pid))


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


def _preload():
    """Import what the scheduler and the workers use. A name that is gone is an error.

    Our own modules are found through public names and by listing a package, so they may be renamed.
    """
    import prefect_hetero
    from prefect_hetero import execution

    for name in ("dask.cli", "distributed.cli.dask_scheduler", "distributed.cli.dask_worker"):
        import_module(name)
    # The package imports a public name's module on first use.
    for name in ("read_data", "write_data", "predict", "train_xgboost"):
        getattr(prefect_hetero, name)
    for module in pkgutil.walk_packages(execution.__path__, f"{execution.__name__}."):
        import_module(module.name)


def _serve():
    """Fork a child for each request on stdin. Only a child returns, with its request."""
    gc.disable()
    _preload()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        # The child closes this pipe once it has its own session, and so can be killed as a group.
        read_end, write_end = os.pipe()
        if not (pid := os.fork()):
            os.setsid()
            os.close(read_end)
            os.close(write_end)
            return json.loads(line)
        os.close(write_end)
        os.read(read_end, 1)
        os.close(read_end)
        print(pid, flush=True)
    # The tests have ended, perhaps killed before they could clean up.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    sys.exit()


def _run_dask(arguments, cwd, environment, log):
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
    _run_dask(*_serve())
